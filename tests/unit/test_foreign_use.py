from gpumuster_service.ray_side.foreign import OwnReservations

TOTALS = {"node": (2, 8)}
FREE, WITH_OURS = {"GPU": 2, "CPU": 8}, {"GPU": 1, "CPU": 8, "bundle_group_ours": 1000}


def test_what_is_taken_and_is_not_ours_is_another_jobs():
    own = OwnReservations()
    own.add("ours", 1, 0, now=0)
    assert own.foreign_use(TOTALS, {"node": {**WITH_OURS, "GPU": 0, "CPU": 5}}, 1) == {"node": (1, 3)}


def test_a_stale_view_does_not_make_our_own_gpu_another_jobs():
    own = OwnReservations()
    own.add("ours", 1, 0, now=0)
    for now, view in enumerate([FREE, WITH_OURS, FREE, WITH_OURS, FREE]):
        assert own.foreign_use(TOTALS, {"node": view}, now) == {"node": (0, 0)}
