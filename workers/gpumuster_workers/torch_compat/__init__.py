"""Every use of torch's private parts, and the one owner of process groups.

tests/unit/test_torch_compat.py has a test for each private part, which fails if torch changes it.
"""
