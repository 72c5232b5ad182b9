from benchmarks.options import parse_arguments
from benchmarks.suite import run_suite

run_suite(parse_arguments(None))
