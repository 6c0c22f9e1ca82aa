import pytest

from buffer.consumer import Consumer
from buffer.messages import Position, Weights
from buffer.producer import Producer
from tests.support.rig import RUN, prompt_at, rules


@pytest.fixture
async def sides(redis):
    """Opens either side of the buffer on a real Redis."""
    links = []

    class Sides:
        async def trainer(self, lineage="a", position=Position(), home="here", run_id="run", **settings):  # noqa: B008
            consumer = Consumer(redis.url, RUN, rules(**settings), prompt_at)
            links.append(consumer.link)
            await consumer.acquire(home)
            await consumer.start(run_id, "{}", Weights(lineage, position.step, "path"), position)
            return consumer

        async def worker(self, name="w", engine=None):
            producer = Producer(redis.url, RUN, name)
            links.append(producer.link)
            producer.engine_id = engine or name
            await producer.beat()
            return producer

    yield Sides()
    for link in links:
        await link.close()
