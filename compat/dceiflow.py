"""For projects/train_events.py: DCEIFlow's own checkpoints."""

from common import Record, UserError, log


def translate(checkpoint: Record, signed: bool | None) -> Record:
    """Add a spec, and what --resume needs. The weights tell the grid's channels, but not whether they are `signed`."""
    source = checkpoint["source"]
    if "enet.conv1.weight" not in checkpoint["state_dict"]:
        raise UserError(f"{source} is not a DCEIFlow checkpoint; check --checkpoint, or use train_flow.py for RAFT's")

    channels = checkpoint["state_dict"]["enet.conv1.weight"].shape[1]
    if channels % 2:
        signed = True
    elif signed is None:
        log(f"{source} takes {channels} channels, read as bins of each polarity; --no_event_polarity overrides that")
    grid = {"bins": channels if signed else channels // 2, "signed": bool(signed)}

    # The state goes by position. After fnet's 32 tensors it has cnet's norm1 and then conv1; we have conv1 first.
    for group in checkpoint.get("optimizer", {}).get("param_groups", []):
        order = group["params"]
        order[32:36] = order[34:36] + order[32:34]
    return checkpoint | {"spec": {"model": "dceiflow", "grid": grid}, "epoch": checkpoint.get("index")}
