from dataclasses import asdict

from typer import Exit

from autov_cli.cli import options as o
from autov_cli.cli.output import show_json, show_table


def doctor(device: o.Device = "auto", as_json: o.Json = False) -> None:
    """Show the device, ONNX provider, caches and versions, with a fix for each problem.

    Example: autov doctor --device cuda
    """
    from autov_cli.doctor import examine

    findings = list(examine(device))
    if as_json:
        for each in findings:
            show_json(asdict(each))
    else:
        show_table(
            ("FIX", each.check, f"{each.found} -> {each.fix}")
            if each.fix
            else ("ok", each.check, each.found)
            for each in findings
        )
    raise Exit(1 if any(each.fix for each in findings) else 0)
