"""The graph of ST-GCN (Yan, Xiong and Lin, 2018). Its layers are those of the script's Recognizer."""

import numpy as np

NAMES = ()  # --model stgcn is a row of the script's MODELS


def partition(hops: np.ndarray, centre: int, max_hop: int) -> np.ndarray:
    """(V, V) distances -> (K, V, V): the joint itself, then for each hop those away from the centre and towards it."""
    near = 1.0 * (hops <= max_hop)
    near /= near.sum(0)
    to_centre = np.where(hops[centre] <= max_hop, hops[centre], np.inf)  # as in PYSKL, all far joints tie
    outer = to_centre[:, None] >= to_centre

    subsets = [near * (hops == 0)]
    for hop in range(1, max_hop + 1):
        ring = near * (hops == hop)
        subsets += [ring * outer, ring * ~outer]
    return np.stack(subsets)
