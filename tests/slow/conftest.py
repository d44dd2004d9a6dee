from support.fixtures import one_thread, place, three_nodes  # noqa: F401
