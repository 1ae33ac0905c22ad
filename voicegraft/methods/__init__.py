"""One folder for each method, with all of it that is no LightningModule or callback."""
