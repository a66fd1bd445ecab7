"""The graphs of ST-GCN (Yan, Xiong and Lin, 2018). Its layers are those of the script's Recognizer."""

import numpy as np

NAMES = ()  # --model stgcn is a row of the script's MODELS


def graph(mode: str, inward: np.ndarray, hops: np.ndarray, max_hop: int) -> np.ndarray:
    """(K, V, V), from the (V, V) parents and distances. PYSKL's "binary_adj" is all edges in one subset."""
    if mode == "binary_adj":
        return (inward + inward.T)[None]
    if mode != "stgcn_spatial":
        raise ValueError(f"the graph {mode} is not supported; use spatial, stgcn_spatial or binary_adj")

    # The joint itself, then for each hop those away from the centre and those towards it.
    centre = (inward.any(1) & ~inward.any(0)).argmax()  # a parent, and nobody's child
    near = 1.0 * (hops <= max_hop)
    near /= near.sum(0)
    to_centre = np.where(hops[centre] <= max_hop, hops[centre], np.inf)  # as in PYSKL, all far joints tie
    outer = to_centre[:, None] >= to_centre

    subsets = [near * (hops == 0)]
    for hop in range(1, max_hop + 1):
        ring = near * (hops == hop)
        subsets += [ring * outer, ring * ~outer]
    return np.stack(subsets)
