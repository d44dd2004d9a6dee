"""Takes the README's picture. Given a folder, it puts every view there: wide and narrow, light and dark."""

import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright

import gpumuster as gm


def train() -> None:
    print(f"step 100, loss {1 / (2 + gm.here().rank):.3f}")


def fine_tune() -> None:
    time.sleep(600)


with gm.local(nodes=3, gpus_per_node=4, keep_warm=0) as cluster, sync_playwright() as playwright:
    ada = gm.connect(cluster.url, cluster.add_user("ada", max_gpus=6, max_priority=1))
    ben = gm.connect(cluster.url, cluster.add_user("ben", max_gpus=4))
    cluster.drain(2, "a new fan, back on Monday")
    group = ada.group(gpus=[1, 2, 6], name="training", detach=True)
    ben.group(gpus=[4], name="notebook", idle_timeout=7200, detach=True)
    ada.launch(["python", "evaluate.py"], gpus=[4, 5], name="evaluation", priority=1)
    ben.launch(["python", "sweep.py"], gpus=[6, 7], name="sweep", preemptible=True)
    group.put("embeddings", torch.rand(30_522, 8))
    group.share("scores", dict)
    group.run(train)
    with suppress(gm.RankError):
        group.run(lambda: 1 / (gm.here().rank - 1))

    page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
    page.set_viewport_size({"width": 1200, "height": 720})
    group.submit(fine_tune)
    page.goto(cluster.page_url)
    page.get_by_text("running fine_tune").first.wait_for()
    page.get_by_text("admin holds").wait_for()
    for gpu in (0, 3):
        page.get_by_role("button", name=f"GPU {gpu},").click()
    page.screenshot(path=Path(__file__).with_name("page.png"), full_page=True)

    views = {
        "cluster": ("", "New group"),
        "history": ("history", "History"),
        "users": ("users", "Named users"),
        "api": ("api", "REST API"),
        "group": ("groups/training", "Ranks"),
    }
    for name, (route, heading) in views.items() if sys.argv[1:] else ():
        page.goto(f"{cluster.url}/#/{route}")
        page.get_by_role("heading", name=heading).wait_for()
        if name == "group":
            page.get_by_role("button", name="Gather rows").click()
            page.locator(".result").wait_for()
        page.locator("summary").nth(2 * (name == "api")).click()
        for width, theme in ((1200, "light"), (390, "dark")):
            page.set_viewport_size({"width": width, "height": 720})
            page.emulate_media(color_scheme=theme)
            page.screenshot(path=Path(sys.argv[1], f"{name}-{theme}.png"), full_page=True)
