"""Deep Q-learning on CartPole, with an agent on each rank. Needs `pip install gymnasium torchrl`.

The agents play at once, and add their steps to one prioritized replay buffer. Meanwhile the learner samples from that
and publishes its weights, which each agent pulls when it is ready.

Set GPUMUSTER_URL to use a running cluster. Otherwise one is simulated.
"""

import copy
import os
import statistics

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict
from torch import nn

import gpumuster as gm
from gpumuster.torchrl import replay_buffer

AGENTS, SEED = 2, 0
MOST_ROUNDS, STEPS, UPDATES = 200, 100, 40  # In a round, each agent takes these steps and the learner these updates.
GOOD_RETURN = 170  # An episode earns 1 for each step, and has at most 200.


def new_network() -> nn.Module:
    """It gives the value of each action in a state."""
    return nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))


def as_items(steps: list[tuple]) -> TensorDict:
    states, actions, next_states, fell = (torch.from_numpy(np.array(column)) for column in zip(*steps, strict=True))
    return TensorDict(state=states, action=actions, next={"state": next_states, "fell": fell}, batch_size=[len(steps)])


class Agent:
    def __init__(self, buffer, weights: gm.Weights) -> None:
        self.buffer, self.weights, self.version = buffer, weights, 0
        self.device, seed = gm.here().device, SEED + gm.here().rank
        self.network = new_network().to(self.device).requires_grad_(False)
        self.dice = np.random.default_rng(seed)
        self.environment = gymnasium.make("CartPole-v1", max_episode_steps=200)
        self.state, self.earned = self.environment.reset(seed=seed)[0], 0

    def play(self, randomness: float) -> list[float]:
        """Returns what the episodes that have ended have earned."""
        self.version = self.weights.pull(self.network, newer_than=self.version, timeout=0)
        steps, returns = [], []
        for _ in range(STEPS):
            if self.dice.random() < randomness:
                action = int(self.dice.integers(2))
            else:
                action = int(self.network(torch.from_numpy(self.state).to(self.device)).argmax())
            next_state, reward, fell, timed_out, _ = self.environment.step(action)
            steps.append((self.state, action, next_state, fell))
            self.state, self.earned = next_state, self.earned + reward
            if fell or timed_out:
                returns.append(self.earned)
                self.state, self.earned = self.environment.reset()[0], 0
        self.buffer.extend(as_items(steps))
        return returns


class Learner:
    def __init__(self, buffer, weights: gm.Weights) -> None:
        self.buffer, self.weights, self.network = buffer, weights, new_network()
        self.optimizer = torch.optim.Adam(self.network.parameters(), lr=0.002, fused=True)

    def learn(self) -> None:
        target = copy.deepcopy(self.network).requires_grad_(False)
        for _ in range(UPDATES):
            batch = self.buffer.sample()
            wanted = 1 + 0.99 * target(batch["next", "state"]).amax(1) * ~batch["next", "fell"]
            errors = self.network(batch["state"]).gather(1, batch["action"][:, None])[:, 0] - wanted
            self.optimizer.zero_grad()
            (batch["priority_weight"] * errors.square()).mean().backward()
            self.optimizer.step()
            self.buffer.update_tensordict_priority(batch.set("td_error", errors.detach().abs()))
        self.weights.publish(self.network.state_dict())


torch.manual_seed(SEED)
torch.set_num_threads(1)  # The network is too small for more.
with gm.connect() if "GPUMUSTER_URL" in os.environ else gm.local(gpus_per_node=AGENTS) as cluster:
    group = cluster.group(gpus=AGENTS)
    example = as_items([(np.zeros(4, np.float32), 0, np.zeros(4, np.float32), False)])[0]
    buffer = replay_buffer(group, "replay", 100_000, example, batch_size=128, prioritized=True)
    weights = group.weights("policy")
    agents, learner = group.spawn(Agent, buffer, weights), Learner(buffer, weights)

    returns = [earned for ended in agents.play(randomness=1) for earned in ended]  # Now there is something to sample.
    for round in range(MOST_ROUNDS):
        playing = agents.play.future(randomness=max(1 - round / 20, 0.02))
        learner.learn()
        returns += [earned for ended in playing.result() for earned in ended]
        if len(returns) >= 40 and statistics.mean(returns[-20:]) >= GOOD_RETURN:
            break

    print(f"{len(buffer):,} steps, and {weights.version} versions of the weights")
    print(f"first 20 episodes: {statistics.mean(returns[:20]):.0f} steps")
    print(f"last 20 episodes: {statistics.mean(returns[-20:]):.0f} steps")
