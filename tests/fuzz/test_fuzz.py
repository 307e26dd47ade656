import itertools
import math
import os
import sys
from importlib import import_module

import pytest

pytestmark = [pytest.mark.host, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")]

QUICK = {"model_files": 700, "table_files": 200, "expressions": 300, "saved_models": 120}  # inputs
SECONDS = float(os.environ.get("PARTITA_FUZZ_SECONDS", math.inf))
FIRST = int(os.environ.get("PARTITA_FUZZ_SEED", 0))


@pytest.mark.parametrize("target", QUICK)
def test_each_input_gives_a_right_answer_or_a_clear_error(target, tmp_path):
    campaign = import_module("fuzz.harness").Campaign(import_module(f"fuzz.{target}"), tmp_path)
    campaign.run(
        itertools.count(FIRST) if math.isfinite(SECONDS) else range(FIRST, FIRST + QUICK[target]), SECONDS
    )
    print(f"{target}: {campaign.summary()}")
    if campaign.faults():
        pytest.fail("\n".join(campaign.faults()), pytrace=False)
    assert campaign.tried < 100 or 0.1 < campaign.accepted / campaign.tried < 0.9
