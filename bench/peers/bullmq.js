// BullMQ's Node client: `work PORT` serves the flow, and `run PORT COUNT` times one and prints its seconds.
import assert from "node:assert";
import process from "node:process";
import { FlowProducer, Queue, Worker } from "bullmq";
import Redis from "ioredis";

const [mode, port, count] = process.argv.slice(2);
const connection = { host: "127.0.0.1", port: Number(port) };
const redis = new Redis(connection);

if (mode === "work") {
  new Worker("items", async (job) => job.data, { connection, concurrency: 512 });
  const merge = async (job) => {
    const parts = Object.values(await job.getChildrenValues()).sort((a, b) => a[0] - b[0]);
    await redis.rpush(job.name, JSON.stringify(parts.map((part) => part[1])));
  };
  new Worker("merge", merge, { connection });
} else {
  await new Queue("items", { connection }).setGlobalConcurrency(1024);
  const flows = new FlowProducer({ connection });
  const items = Array.from({ length: Number(count) }, (_, index) => String(index).padStart(200, "0"));
  const [name, began] = [`reply-${process.pid}`, Date.now()];
  const children = items.map((text, index) => ({ name: "item", queueName: "items", data: [index, text] }));
  await flows.add({ name, queueName: "merge", children });
  const merged = JSON.parse((await redis.blpop(name, 0))[1]);
  const seconds = (Date.now() - began) / 1000;
  assert.deepStrictEqual(merged, items);
  process.stdout.write(`${seconds}\n`, () => process.exit(0));
}
