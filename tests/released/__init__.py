"""What each release left in tests/stored: its iterator states, the batches around them, and the data that it wrote.

`PYTHONPATH=RELEASE:tests python -m released 0_2` records one, where RELEASE holds that release's package. The command
writes only what is absent, so a case can be added. Never record with later code, and never change what is recorded.
"""
