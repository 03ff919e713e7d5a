import os

import pytest
import torch
from workloads.engines import ENGINES


@pytest.fixture(scope="session")
def engine():
    """SPMD and gloo each need processes of their own, which test_engines.py starts."""
    yield ENGINES[os.environ.get("SHARDING_ENGINE", "cpu")]()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
