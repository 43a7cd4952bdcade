"""The harness that compares untuned K-FAC with tuned baselines on real data, in steps and in seconds.

Each module uses only those above it:

- `task`, `tasks`, `metrics`: a model with its data, its test metric and its budget of steps.
- `soap`, `optimizers`: the baselines, and the `Setting` of one.
- `runner`: trains one task with one optimizer. Start here for an experiment.
- `peers`, `forms`: other libraries' optimizers, and the name of each way to run an optimizer.
- `search`, `store`, `tuning`: find each baseline's best setting, and keep it in settings.json.
- `race`, `measure`: run those settings on fresh seeds, and find what K-FAC needs to reach each final loss.
- `summary`, `report`, `plots`: ratios, tables and pictures of the measurements.
"""
