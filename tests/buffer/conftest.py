import pytest

from buffer.client.consumer import Consumer
from buffer.client.producer import Producer
from buffer.messages import Position, Weights
from tests.support.rig import RUN, prompt_at, rules


@pytest.fixture
async def sides(redis):
    """Opens either side of the buffer on a real Redis."""
    links = []

    class Sides:
        async def trainer(self, lineage="a", position=Position(), home="here", run_id="run", **settings):  # noqa: B008
            consumer = Consumer(redis.url, RUN, rules(**settings), prompt_at)
            links.append(consumer.connection)
            await consumer.acquire(home)
            await consumer.start(run_id, "{}", Weights(lineage, position.step, "path"), position)
            return consumer

        async def worker(self, name="w", engine=None):
            producer = Producer(redis.url, RUN, name)
            links.append(producer.connection)
            producer.engine_id = engine or name
            await producer.beat()
            return producer

    yield Sides()
    for connection in links:
        await connection.close()
