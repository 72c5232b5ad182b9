"""Runs verl's training command on a Ray cluster that connects to no other host."""

import runpy

from benchmarks.local_ray import keep_ray_local

keep_ray_local()
runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)
