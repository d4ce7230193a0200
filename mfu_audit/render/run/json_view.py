"""The JSON form of each whole-run result: its fields, after a schema number."""

import dataclasses
import json

from mfu_audit.run.doctor import Diagnosis
from mfu_audit.run.fingerprints import FingerprintComparison
from mfu_audit.run.plan import Plan
from mfu_audit.run.result import History

SCHEMA = 1


def to_json(result: History | Plan | Diagnosis | FingerprintComparison) -> str:
    fields = dataclasses.asdict(result)
    fields.pop("series", None)  # chart data is no part of the stable keys
    return json.dumps({"schema": SCHEMA, **fields}, indent=2, allow_nan=False) + "\n"
