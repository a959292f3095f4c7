"""`Streams` is the source of blocks for graphs with times. It makes named columns from histories.

- An **example** is a row of the labelled table, with the time at which it is asked about.
- A **stream** is a table whose rows are matched with an example by links or by shared values, such
  as the orders of the same customer. The rows that match the same keys have one **owner**.
- A **column** is a value of the example, or a statistic over a window of a stream's latest rows.
  Every join is point-in-time: an example reads only what was known at its own time.

Stacking joins and aggregates in this way goes back to Kanter and Veeramachaneni, "Deep Feature
Synthesis: Towards Automating Data Science Endeavors" (2015).

`layout` and `database` see a graph as tables. `expressions` says what a column is, `names` names
it, and `history` computes it. `candidates`, `probes`, `pool` and `screening` choose the columns to
keep, and `ranks`, `level` and `layers` hand them to the net. `feeds` compares a later database with
that of training. Start with `source`.
"""
