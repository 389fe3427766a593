"""Records how the JavaScript library numfmt, which follows Excel, shows numbers under format codes.

In a folder where `npm install numfmt` has run:

    python PATH/TO/tests/references/record_cell_formats.py
"""

import json
import subprocess
from pathlib import Path

NUMBERS = [0, 7, 2.5, -2.5, 0.125, 2.675, 0.999, 1234.5, -1234567.891, 5551234567]
NUMBER_CODES = [
    *("0", "0.00", "00000", "#,##0", "#,##0.00", "0.0#", "#.00", "0%", "0.00%", "#,##0,", '0.0,,"M"'),
    *('"$"#,##0.00', "$#,##0_-", "#,##0.00\\ [$€-1809]", "[$£-809]#,##0", '0.0" kg"', '"No. "000', 'General" m"'),
    *("#,##0.00_);(#,##0.00)", '"$"#,##0_);[Red]("$"#,##0)', '+0.0;-0.0;"none"'),
    '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)',
    *("000-0000", "[<=9999999]000-0000;(000) 000-0000", "0.00E+00", "# ?/?", "# ??/??", "# ?/8"),
]
DAYS = [45322.5625, 45293.00347222222, 45657.99]  # since 1900, as Excel counts them
DATE_CODES = ["h:mm", "hh:mm:ss", "h:mm AM/PM", "mm:ss", "mmm-yy", "d-mmm", "mmmm yyyy", "yyyy", "dddd", "m/d"]
DURATIONS = [0.0625, 1.0869212962962962]
DURATION_CODES = ["[h]:mm", "[h]:mm:ss", "[mm]:ss", "mm:ss.0"]
SHOW = """
import {format} from "numfmt";
console.log(JSON.stringify(JSON.parse(process.argv[1]).map(([code, values]) => values.map(v => format(code, v)))));
"""

if __name__ == "__main__":
    cases = [(code, NUMBERS) for code in NUMBER_CODES] + [("##0.0E+0", NUMBERS[1:])]
    cases += [(code, DAYS) for code in DATE_CODES] + [(code, DURATIONS) for code in DURATION_CODES]
    shown = json.loads(subprocess.check_output(["node", "--input-type=module", "-e", SHOW, json.dumps(cases)]))
    lines = [json.dumps([*case, texts], ensure_ascii=False) for case, texts in zip(cases, shown, strict=True)]
    Path(__file__).with_name("cell_formats.json").write_text("[\n" + ",\n".join(lines) + "\n]\n", encoding="utf-8")
