"""The examples, which need the cluster to themselves."""

from support.examples import ExampleTests


class TestExamples(ExampleTests):
    pass
