import csv
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

AMOUNTS = {
    "9.50.": "9.5",
    "RM 1,060.30.": "1060.3",
    "10.00 RM": "10",
    "1,66.": "",
    "7 16.31": "",
    "-3.00": "",
    "=cmd()": "",
    None: "",
}


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
def test_the_recipe_gives_a_number_only_where_it_is_plain_and_never_a_formula():
    page = (Path(__file__).parents[1] / "docs/batch.md").read_text()
    (program,) = re.findall(r"jq -rn '(.*?)' > totals.csv", page, re.DOTALL)
    rows = "\n".join(json.dumps({"image": "@a.jpg", "answer": answer}) for answer in AMOUNTS)
    output = subprocess.check_output(["jq", "-rn", program], input=rows, text=True)
    table = list(csv.DictReader(output.splitlines()))
    amounts = [row["amount"] and f"{float(row['amount']):g}" for row in table]
    assert amounts == list(AMOUNTS.values())
    assert not any(cell.startswith(tuple("=+-@")) for row in table for cell in row.values())
