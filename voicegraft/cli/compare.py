"""`voicegraft compare`."""

import argparse
from typing import Any

from voicegraft.errors import VoicegraftError
from voicegraft.evaluation.comparing import compare
from voicegraft.evaluation.outputs import read_details


def run(options: argparse.Namespace) -> dict[str, Any]:
    evaluations = []
    for path in (options.a, options.b):
        if (details := read_details(path)) is None:
            raise VoicegraftError(f"{path} is not the .json file of an evaluation. `voicegraft evaluate` writes one.")
        evaluations.append(details)
    return {"a": str(options.a), "b": str(options.b)} | compare(evaluations[0], evaluations[1], options.show)


def describe(result: dict[str, Any]) -> str:
    unpaired = f" {result['unpaired']} that only one of them has are left out." if result["unpaired"] else ""
    lines = [f"A is {result['a']}, and B is {result['b']}."]
    lines += [f"{result['paired']} turns are in both.{unpaired} A * marks an interval that excludes 0."]
    if "first_token_seconds" in result["measures"]:
        lines.append("Times are of the timed replies alone, and change with the machine's load.")
    lines.append("")
    lines.append(f"{'':<26}{'A':>9}{'B':>9}{'B - A':>9}  95% interval")
    for name, each in result["measures"].items():
        line = f"{name:<26}{each['a']:>9.3f}{each['b']:>9.3f}{each['difference']:>+9.3f}"
        if interval := each["interval"]:
            line += f"  {interval[0]:+.3f} to {interval[1]:+.3f}{' *' if interval[0] * interval[1] > 0 else ''}"
        lines.append(line)
    lines += ["", "Settings that differ:" if result["settings"] else "No setting differs."]
    lines += [f"  {name}: {one!r:.100} in A, {other!r:.100} in B" for name, (one, other) in result["settings"].items()]
    lines += ["", "Replies that changed most:"] if result["changed_most"] else []
    for each in result["changed_most"]:
        # As reprs, since a model's text may hold a terminal's control codes.
        lines.append(f"  {each['id']!r}, turn {each['turn']}, which is about {each['prompt'] or each['reference']!r}")
        for side in "ab":
            said = "" if each[side]["heard"] is None else f", and the judge heard {each[side]['heard']!r}"
            lines.append(f"    {side.upper()} wrote {each[side]['text']!r}{said}")
    return "\n".join(lines)
