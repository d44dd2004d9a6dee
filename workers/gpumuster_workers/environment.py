"""The environment variables of a rank: torchrun's, and those that steer CUDA, gloo and NCCL."""

from collections.abc import Mapping

from gpumuster_core.config.credentials import GROUP_TOKEN_VARIABLE, GROUP_URL_VARIABLE
from gpumuster_workers.jobs import Assignment, StoreAddress

PREEMPTION_VARIABLE = "GPUMUSTER_PREEMPTION_FILE"
"""Names a file that exists once the group has been preempted. So all that a rank starts can find that out."""

_TO_SURVIVE = {
    # Abort the communicator after an error, and keep the process. torchrun's 1 and torch's 3 would kill the rank.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
    # NCCL's watchdog would also kill it after a CUDA error, before the rank could say what has happened.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # The watchdog sleeps four times this long before it aborts, which is a minute by default.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250",
    # After an error in any group, torch's monitor would write a dump, sleep for 8 minutes and then kill the rank.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # Connect for all algorithms with the group. At its first use, each would wait for peers beyond reach of an abort.
    "NCCL_RUNTIME_CONNECT": "0",
}


def rank_variables(assignment: Assignment, interface: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """What to set. Network and NCCL settings that the node already has are the user's, and are kept."""
    access, place = assignment.access, assignment.place
    node, world_size = access.rank_nodes[place.rank], len(access.rank_nodes)
    defaults = {
        **interface_variables(interface),
        "NCCL_RAS_ENABLE": "0",  # It would open more ports.
        **_TO_SURVIVE,
    }
    fixed = {
        "RANK": place.rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_world_size,
        "GROUP_RANK": node,
        "NODE_RANK": node,
        "GROUP_WORLD_SIZE": len(access.nodes),
        "ROLE_NAME": "default",
        "ROLE_RANK": place.rank,
        "ROLE_WORLD_SIZE": world_size,
        "TORCHELASTIC_RUN_ID": access.group,  # Without it, Fabric misnumbers ranks on several nodes.
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": True,  # The store is already listening, so rank 0 must not start one.
        "OMP_NUM_THREADS": assignment.threads,
        "CUDA_VISIBLE_DEVICES": ",".join(assignment.visible),
        "TORCH_GLOO_LAZY_INIT": 0,  # Nothing can free a collective that waits for a peer to connect.
    }
    if assignment.token:
        fixed |= {GROUP_TOKEN_VARIABLE: assignment.token, GROUP_URL_VARIABLE: assignment.service_url}
    fixed |= memory_cap(assignment.memory_fraction, inherited)
    kept = {name: inherited.get(name) or value for name, value in defaults.items()}
    return kept | {name: str(value) for name, value in fixed.items()}


def for_command(of_rank: Mapping[str, str], inherited: Mapping[str, str]) -> dict[str, str]:
    """A command's environment. As under torchrun, it ends after an error where a rank would go on."""
    ours = {name: value for name, value in _TO_SURVIVE.items() if not inherited.get(name)}
    kept = {name: value for name, value in of_rank.items() if ours.get(name) != value}
    return kept | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}


def memory_cap(fraction: float | None, variables: Mapping[str, str]) -> dict[str, str]:
    """What to change so that torch takes no more of a GPU. It reads only the first of its variables that is set."""
    if fraction is None:
        return {}
    names = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
    name = next((name for name in names if name in variables), names[1])
    cap = f"per_process_memory_fraction:{fraction:.9f}"
    others = [option for option in variables.get(name, "").split(",") if option and option != cap]
    return {name: ",".join([*others, cap])}


def interface_variables(interface: str) -> dict[str, str]:
    """Left to itself gloo advertises whatever the host name resolves to. Without the `=`, NCCL matches prefixes."""
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}


def store_variables(store_address: StoreAddress) -> dict[str, str]:
    return {"MASTER_ADDR": store_address.address, "MASTER_PORT": str(store_address.port)}
