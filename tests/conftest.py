import json
import os

import pytest

from tests.support import corpus

# Ranks talk over loopback only, and storage clients find neither real credentials nor a metadata service.
os.environ |= {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "DS_ACCELERATOR": "cpu",
    "TOKENIZERS_PARALLELISM": "false",
}


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    """For each tiny recipe, an overlay: two weighted sources, and fewer validation samples than lanes."""
    folder = tmp_path_factory.mktemp("small_data")
    long, short = corpus(folder / "long", 90, 40, frames=(20, 60)), corpus(folder / "short", 37, 100)
    # For DrVoice, some rows then hold only text, and some ranks hear nothing.
    mixed = corpus(folder / "mixed", 50, 20, varied=True)
    shared = {"val": corpus(folder / "val", 3), "test": None, "row_audio_steps": 160}
    overlays = {}
    for recipe, stage, second, positions in (("tiny-prime", "mtp", short, 128), ("tiny-drvoice", "refine", mixed, 160)):
        sources = {"long": {"shards": long, "weight": 2}, "short": {"shards": second}}
        data = shared | {"train": sources, "row_positions": positions}
        overlays[recipe] = folder / f"{recipe}.yaml"
        overlays[recipe].write_text(json.dumps({"data": data, "stages": {stage: {"weights": {"long": 0.5}}}}))
    return overlays
