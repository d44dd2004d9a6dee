"""REINFORCE on CartPole with an agent on each rank. Needs `pip install gymnasium`.

The agents choose their actions at once, each for an environment of its own. They average their gradients with a
collective, and tell a shared scoreboard how they did.

Set GPUMUSTER_URL to use a running cluster. Otherwise one is simulated.
"""

import os
import statistics

import gymnasium
import numpy as np
import torch
import torch.distributed as dist

import gpumuster as gm

AGENTS, ROUNDS = 2, 150


class Scoreboard:
    def __init__(self) -> None:
        self.scores: list[int] = []

    def report(self, score: int) -> None:
        self.scores.append(score)


class Agent:
    def __init__(self, scoreboard: Scoreboard) -> None:
        self.scoreboard = scoreboard
        self.device = gm.here().device
        torch.manual_seed(0)  # The same weights on every rank, but different dice.
        self.policy = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
        torch.manual_seed(gm.here().rank)
        self.optimizer = torch.optim.Adam(self.policy.to(self.device).parameters(), lr=0.005)
        self.log_probabilities: list[torch.Tensor] = []

    def act(self, state: np.ndarray | None) -> int | None:
        if state is None:
            return None
        log_probabilities = self.policy(torch.tensor(state, device=self.device)).log_softmax(0)
        action = int(torch.multinomial(log_probabilities.exp(), 1))
        self.log_probabilities.append(log_probabilities[action])
        return action

    def learn(self) -> None:
        steps = len(self.log_probabilities)
        returns = 1 - 0.99 ** torch.arange(steps, 0, -1, device=self.device)  # Every step earns the same reward.
        self.optimizer.zero_grad()
        (torch.stack(self.log_probabilities) * (returns.mean() - returns) / returns.std()).sum().backward()
        for parameter in self.policy.parameters():
            dist.all_reduce(parameter.grad)
        self.optimizer.step()
        self.log_probabilities.clear()
        self.scoreboard.report(steps)


def step(environment: gymnasium.Env, action: int | None) -> np.ndarray | None:
    if action is None:
        return None
    state, _, fell, timed_out, _ = environment.step(action)
    return None if fell or timed_out else state


with gm.connect() if "GPUMUSTER_URL" in os.environ else gm.local(gpus_per_node=AGENTS) as cluster:
    group = cluster.group(gpus=AGENTS)
    scoreboard = group.share("scoreboard", Scoreboard)
    agents = group.spawn(Agent, scoreboard)
    environments = [gymnasium.make("CartPole-v1", max_episode_steps=200) for _ in agents]

    for round in range(ROUNDS):
        states = [environment.reset(seed=AGENTS * round + n)[0] for n, environment in enumerate(environments)]
        while any(state is not None for state in states):
            states = list(map(step, environments, agents.act.each(states)))
        agents.learn()

    scores = scoreboard.scores
    print(f"first 20 episodes: {statistics.mean(scores[:20]):.0f} steps")
    print(f"last 20 episodes: {statistics.mean(scores[-20:]):.0f} steps")
