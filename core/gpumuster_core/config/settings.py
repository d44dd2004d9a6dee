"""The settings of a server. Each is also a `GPUMUSTER_*` variable."""

import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ByteSize, Field, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from gpumuster_core import limits
from gpumuster_core.errors import InvalidError
from gpumuster_core.system.network import port_range

DEFAULT_PORT = 7411


class Settings(BaseSettings):
    """How a server runs. docs/settings.md describes each field."""

    model_config = SettingsConfigDict(env_prefix="GPUMUSTER_", env_ignore_empty=True, frozen=True)

    host: str = "127.0.0.1"
    port: int = Field(DEFAULT_PORT, ge=0, le=65535)
    token: str | None = Field(None, repr=False)
    ray_address: str | None = None
    head: str | None = None
    simulate: str | None = None
    state_dir: Path | None = None
    keep_warm: float | None = Field(None, ge=0)
    start_timeout: float = Field(300, gt=0)
    grace: float = Field(10, gt=0)
    preempt_grace: float = Field(30, ge=0, le=10**6)
    autoscale: bool = False
    silence_timeout: float = Field(limits.SILENCE_SECONDS, ge=2, le=10**6)
    spool_limit: ByteSize = ByteSize(16 << 30)
    tensor_memory: ByteSize | None = None
    allowed_hosts: str = ""
    tls_cert: Path | None = None
    tls_key: Path | None = None
    token_file: Path | None = None
    connection_file: Path | None = None
    dashboard: bool = True
    dashboard_port: int | None = Field(None, ge=0, le=65535)
    ray_port: int = Field(0, ge=0, le=65535)
    node_ports: str | None = None
    log_format: Literal["text", "json"] = "text"

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, port: object) -> object:
        """Kubernetes sets GPUMUSTER_PORT to a URL in every pod beside a Service named gpumuster."""
        return DEFAULT_PORT if str(port).startswith("tcp://") else port

    @field_validator("token")
    @classmethod
    def _check_token(cls, token: str | None) -> str | None:
        if token is None:
            return None
        token = token.strip()
        if not re.fullmatch(r"[!-~]+", token):
            raise ValueError("use printable ASCII characters and no spaces")
        return token

    @field_validator("simulate")
    @classmethod
    def _check_simulate(cls, simulate: str | None) -> str | None:
        if simulate is not None and not re.fullmatch(r"([1-9]\d?x)?\d\d?", simulate):
            raise ValueError(f"{simulate!r} is not NODESxGPUS, such as 2x4 for two nodes of four GPUs (99x99 at most)")
        return simulate

    @field_validator("node_ports")
    @classmethod
    def _check_node_ports(cls, ports: str | None) -> str | None:
        if ports is not None and len(port_range(ports)) < 200:
            raise ValueError(f"{ports!r} is not a range of 200 ports or more, such as 20000-20999")
        return ports

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.simulate and self.ray_address:
            raise ValueError("simulate needs a Ray cluster of its own, so leave out either it or ray_address")
        if self.head and self.ray_address:
            raise ValueError("head and ray_address both name a Ray cluster, so give one of them")
        if self.autoscale and not self.ray_address:
            raise ValueError("autoscale needs a Ray cluster that has an autoscaler, so give its ray_address")
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key needs tls_cert")
        return self

    @classmethod
    def read(cls, **given: Any) -> Self:
        """The given values, then the environment, then the defaults."""
        try:
            return cls(**given)
        except ValidationError as error:
            faults = (": ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in error.errors())
            raise InvalidError(f"Bad setting. {'. '.join(faults).replace('Value error, ', '')}.") from None

    @property
    def simulated_nodes(self) -> list[int]:
        """How many GPUs each simulated node has. Empty if nothing is simulated."""
        if self.simulate is None:
            return []
        nodes, _, gpus = self.simulate.rpartition("x")
        return [int(gpus)] * int(nodes or 1)

    @property
    def keep_warm_seconds(self) -> float:
        """Other jobs may be waiting for the GPUs of a Ray cluster that is not ours, so idle slots go back at once."""
        if self.keep_warm is not None:
            return self.keep_warm
        return 0 if self.ray_address else 600
