"""The checks of the links between GPUs and between nodes, and the rules that say which link is at fault.

The checks are `peer_copies`, `collectives`, `node_bandwidth` and `framework` within a node, `links` between two nodes
at a time, and `all_nodes`, `parallel_groups` and `fabric_load` across all nodes. Their torch code is in `workloads/`.

A `PairCheck` such as `links` blames a node in these steps:

1. `scheduler` plans each round, and `pairing` chooses its pairs of nodes. All nodes are paired in two or three ways.
   A doubtful node is then paired again, with nodes that are known to be good.
2. The check's own `judge` looks at each end of each rail. `pair_results` joins the two ends into one trial.
3. `grading` compares each trial's bandwidth with the median of its peers. `peer_classes` says which nodes are peers,
   and `link_noise` says how much a slow trial proves in this run.
4. `rail_evidence` adds up each node's trials. `link_faults` finds the cause: a node, one path, or with `shared_causes`
   a switch. Otherwise it stays undecided. `pair_diagnosis` says which nodes need more trials.
5. `pair_findings` turns the diagnosis into findings. `port_rates` and `slow_rails` add those for a fabric that is
   slow on most nodes, where the peers' median is no reference.

`groups` judges the ranks of a `GroupCheck`. `rounds` reads the rounds from the records, and `across_nodes` is where the
judge enters this folder.
"""
