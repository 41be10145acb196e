"""Does ahead of time the work that the first images would otherwise wait for."""

from dop_rt.engines.cuda_graphs import list_bucket_sizes
from dop_rt.runtime.image_embedder import BLANK_IMAGE
from dop_rt.runtime.pipeline import Pipeline

_MAX_CASCADE_SIZE = 64


def warm_up_pipeline(pipeline: Pipeline) -> None:
    """Load every encoder. On a GPU, also compile and capture the graph of each batch size."""
    refiner, settings = pipeline.refiner, pipeline.head.settings
    for embedder in pipeline.embedders:
        runner = embedder.runner
        runner.enable_compilation()
        with runner.activate_text():
            embedder.encoders.text.warm_up()
        max_cascade_size = _MAX_CASCADE_SIZE if runner.is_asynchronous and settings.shortlist else 1
        for image_count in list_bucket_sizes(runner.batch_size) if runner.is_asynchronous else (1, 2):
            batch = embedder.make_blank_batch(image_count)
            with runner.activate(synchronize=True):
                embeddings = embedder.embed_batch(batch)
                if embedder is pipeline.embedder and image_count <= max_cascade_size:
                    state = pipeline.head.compute_state(embeddings)
                    state = state._replace(views=state.views.repeat(1, settings.views, 1))
                    for stage in refiner.stages:
                        state = refiner.run_stage(stage, batch.requests, state)
    if pipeline.embedder.runner.is_asynchronous:
        for _ in range(2):  # the second run captures the single-image graph
            pipeline.run_batch([pipeline.embedder.loader.create_request(BLANK_IMAGE)])
