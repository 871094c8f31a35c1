"""An order in which each part of the batch comes from shards of its own, so that a host downloads only those.

A lane is at least four *strands*, as hosts that do not divide the lanes must share one at each border. Each strand
fills a fixed place in the batches, reads one shard at a time, and has its own interleave of the sources (`strands.py`).
A cursor then only counts a source's rows, so epochs, caps and ends stay exact to the row.

An epoch's shards are put in a line, which is cut into a piece for each strand, of exactly the rows that it will draw
(`dealing.py`). So neighbours in the batch are neighbours in the line, whatever the hosts. After a change of settings,
a strand with too many rows gives its last ones to a strand with too few. `run.py` works all that out again from the
phases since the epoch began, so a state holds nothing for a strand.

Unlike the other orders, this one spreads the empty rows of a last, filled batch through it, and with `split_rows` a cap
may end within a row.

Between them, hosts with 64 or more similar shards each download the data at most about 1.3 times an epoch. It is more:

- With few shards for each host: about twice, with as many shards as hosts.
- If a few shards hold most of the rows, as only those count towards the 64: 1.4 to 1.7 times, as measured.
- With more hosts than lanes: up to `1 + hosts / (lanes * window)` times.
- If hosts hold the same rows, as when a model axis spans them. Each downloads those rows' shards.
- In an epoch in which the run moves to small appends. Every host may download each of those.
- After a change of the batch size or the weights: a few more shards for each host, at the end of that epoch.
- After a restart with empty caches, or a change of length or of a host's rows. The shards in use are fetched again.

Checkpoints depend on every detail here, as they do on `permutation.py`.
"""
