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
    """An overlay with two weighted sources of short samples, and fewer validation samples than lanes."""
    folder = tmp_path_factory.mktemp("small_data")
    overlay = folder / "small.yaml"
    overlay.write_text(f"""
data:
  train:
    long: {{shards: {corpus(folder / "long", 90, 40, frames=(20, 60))}, weight: 2}}
    short: {{shards: {corpus(folder / "short", 37, 100)}}}
  val: {corpus(folder / "val", 3)}
  test: null
  row_positions: 128
  row_audio_steps: 160
stages:
  mtp: {{weights: {{long: 0.5}}}}
""")
    return overlay
