"""Takes the README's picture. Given a folder, it puts every view there: wide and narrow, light and dark."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright

import gpumuster as gm


def train() -> None:
    print(f"step 100, loss {1 / (2 + gm.here().rank):.3f}")


with gm.local(nodes=2, gpus_per_node=4, keep_warm=0) as cluster, sync_playwright() as playwright:
    group = cluster.group(gpus=[1, 2, 6], name="training")
    cluster.group(gpus=[4], name="notebook")
    cluster.request(gpus=[4, 5], name="evaluation", wait=600)
    group.put("embeddings", torch.rand(30_522, 8))
    group.share("scores", dict)
    group.run(train)
    with suppress(gm.RankError):
        group.run(lambda: 1 / (gm.here().rank - 1))

    page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
    page.set_viewport_size({"width": 1200, "height": 720})
    page.goto(cluster.page_url)
    for gpu in (0, 3):
        page.get_by_role("button", name=f"GPU {gpu},").click()
    page.screenshot(path=Path(__file__).with_name("page.png"), full_page=True)

    views = {"cluster": ("", "New group"), "group": ("groups/training", "Ranks"), "api": ("api", "REST API")}
    for name, (route, heading) in views.items() if sys.argv[1:] else ():
        page.goto(f"{cluster.url}/#/{route}")
        page.get_by_role("heading", name=heading).wait_for()
        for label in ("Run collective", "Gather rows") if name == "group" else ():
            page.get_by_role("button", name=label).click()
            page.wait_for_timeout(500)
        page.locator("summary").nth(2 * (name == "api")).click()
        for width, theme in ((1200, "light"), (390, "dark")):
            page.set_viewport_size({"width": width, "height": 720})
            page.emulate_media(color_scheme=theme)
            page.screenshot(path=Path(sys.argv[1], f"{name}-{theme}.png"), full_page=True)
