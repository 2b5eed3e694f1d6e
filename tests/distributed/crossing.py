"""Resumes each of DeepSpeed's runs on these ranks."""

import sys

from zero.test_crossing import RUNS, resume_and_compare

for name in RUNS:
    resume_and_compare(name, sys.argv[1])
print("resumed all")
