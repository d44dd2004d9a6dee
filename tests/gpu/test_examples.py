"""The examples, on GPUs and under NCCL."""

from support.examples import ExampleTests


class TestExamples(ExampleTests):
    pass
