// One JavaScript context. Usage: node javascript_kernel.js FD
// It takes cells from that socket and sends events back, as the Python kernel does.
"use strict";
const { Session } = require("node:inspector");
const { createRequire } = require("node:module");
const net = require("node:net");
const readline = require("node:readline");
const util = require("node:util");
const vm = require("node:vm");

const channel = new net.Socket({ fd: Number(process.argv.pop()) });
const session = new Session();
const SLOT = Symbol.for("aenv.slot");
let interrupt = () => {};

function send(type, fields = {}) {
  channel.write(JSON.stringify({ type, ...fields }) + "\n");
}

function post(method, params) {
  return new Promise((resolve, reject) =>
    session.post(method, params, (error, reply) => (error ? reject(error) : resolve(reply))),
  );
}

// The inspector gives handles. This fetches the value behind one, in a box since it may be a promise.
async function fetch({ objectId, value, unserializableValue }) {
  const holder = await post("Runtime.evaluate", { expression: "globalThis", objectGroup: "cell" });
  await post("Runtime.callFunctionOn", {
    objectId: holder.result.objectId,
    functionDeclaration: "function (value) { this[Symbol.for('aenv.slot')] = [value]; }",
    arguments: [{ objectId, value, unserializableValue }],
  });
  return globalThis[SLOT];
}

// As in a browser's console, a cell may use `await`, and declare a name again.
async function evaluate(expression) {
  const interrupted = new Promise((_, reject) => {
    interrupt = () => reject(new Error("the cell was interrupted"));
  });
  let pending;
  globalThis[SLOT] = () => {
    send("started");
    pending = post("Runtime.evaluate", { expression, replMode: true, objectGroup: "cell" });
    pending.catch(() => {});
  };
  // A loop never yields to a signal's handler, and only `vm` can break into one.
  vm.runInThisContext("globalThis[Symbol.for('aenv.slot')]()", { breakOnSigint: true });
  const { result, exceptionDetails } = await Promise.race([pending, interrupted]);
  const [value] = await fetch(exceptionDetails?.exception ?? result);
  if (exceptionDetails) throw value;
  return [await Promise.race([value, interrupted])];
}

function structureOf(value) {
  try {
    const json = JSON.parse(JSON.stringify(value));
    return typeof value === "object" && util.isDeepStrictEqual(json, value) ? { json } : {};
  } catch {
    return {};
  }
}

async function run({ code, lasting, passing }) {
  Object.assign(process.env, lasting);
  const before = { ...process.env };
  Object.assign(process.env, passing);
  try {
    const [value] = await evaluate(code);
    if (value !== undefined)
      send("result", { is_main_result: true, text: util.inspect(value), ...structureOf(value) });
  } catch (error) {
    const { name, message, stack } = util.types.isNativeError(error)
      ? error
      : { name: "Error", message: util.inspect(error) };
    send("error", { name: String(name), value: String(message), traceback: String(stack ?? "") });
  }
  interrupt = () => {};
  for (const name of Object.keys(passing))
    if (name in before) process.env[name] = before[name];
    else delete process.env[name];
  await post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
}

async function main() {
  session.connect();
  globalThis.require = createRequire(process.cwd() + "/");
  process.on("SIGINT", () => interrupt());
  process.on("uncaughtException", (error) => console.error(error)); // From a timer, say.
  // Output must be in its pipe before the event that follows it.
  for (const stream of [process.stdout, process.stderr]) stream._handle.setBlocking(true);
  send("done");
  for await (const line of readline.createInterface({ input: channel })) {
    await run(JSON.parse(line));
    send("done");
  }
  process.exit();
}

main();
