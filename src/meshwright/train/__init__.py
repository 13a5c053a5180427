"""The trainer behind `meshwright train`, and what the other commands share with it.

`config_loader` reads the user's keys into a `RunConfig` (see `config/`). `start` then begins the
ranks (`launch/`), and each of them runs the loop in `trainer/` on one of the `tasks/`.

The command starts its workers before it would pay for an import of torch. So only `trainer/`,
`tools/` and the watchdog load torch when they are imported.
"""
