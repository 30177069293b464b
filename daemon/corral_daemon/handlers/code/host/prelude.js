// Gives a new engine the script's globals. Its value looks up the controls that main.py drives.
// Nothing here is a guard: the daemon checks every message.
(() => {
  "use strict";
  const { stringify, parse } = JSON;
  const ERROR_LENGTH = 4000;

  const host = {};
  for (const name of ["send", "ask", "schedule", "catalog", "quit"]) {
    host[name] = globalThis[`host_${name}`];
    delete globalThis[`host_${name}`];
  }

  const calls = new Map(); // Sent, by id.
  const queued = new Map(); // Waiting for room among those.
  const timers = new Map();
  let lastCall = 0, lastSent = 0, lastTimer = 0, mostCalls = 0;
  let ended = false, failed = false, failure;

  // With no stack, whose lines would be this file's.
  const misuse = (message) => Object.assign(new TypeError(message), { stack: "" });
  const TOO_LARGE = "the value is too large to pass on";

  function send(message) {
    if (!host.send(stringify(message))) throw misuse(TOO_LARGE);
  }

  function ask(message) {
    const answer = host.ask(stringify(message));
    const { value, error } = answer ? parse(answer) : { error: TOO_LARGE };
    if (error !== undefined) throw misuse(error);
    return value;
  }

  function show(value) {
    const plain = typeof value !== "object" || value instanceof Error;
    return ((plain ? undefined : stringify(value)) ?? String(value)).toWellFormed();
  }

  function sendQueued() {
    while (calls.size < mostCalls && lastSent < lastCall) {
      const id = ++lastSent;
      const { name, input, resolve, reject } = queued.get(id);
      queued.delete(id);
      if (host.send(stringify({ type: "Call", id, name, input }))) calls.set(id, { resolve, reject });
      else reject(`${name} failed: ${TOO_LARGE}`);
    }
  }

  const tool = (name) => (value) =>
    new Promise((resolve, reject) => {
      const input = stringify(value ?? {}) ?? "null";
      queued.set(++lastCall, { name, input, resolve, reject });
      sendQueued();
    });

  function text(value) {
    send({ type: "Text", text: show(value) });
  }

  function image(value, detail) {
    const url = value?.type === "image" ? `data:${value.mimeType};base64,${value.data}` : value?.image_url ?? value;
    if (typeof url !== "string") throw misuse("image takes a data: URL, {image_url} or an MCP image block");
    ask({ type: "Image", url: url.toWellFormed(), detail: show(detail ?? value.detail ?? "high") });
  }

  Object.assign(globalThis, {
    tools: Object.create(null),
    text,
    notify: text,
    image,
    generatedImage(value) {
      image(value);
      if (value.output_hint) text(value.output_hint);
    },
    audio: () => text("(Audio was left out: a result holds only text and images.)"),
    store(key, value) {
      ask({ type: "Store", key: show(key), json: stringify(value) ?? null });
    },
    load(key) {
      const json = ask({ type: "Load", key: show(key) });
      return json === null ? undefined : parse(json);
    },
    yield_control: () => send({ type: "Yield" }),
    exit: () => host.quit(),
    setTimeout(callback, delay, ...values) {
      if (typeof callback !== "function") throw misuse("setTimeout takes a function");
      timers.set(++lastTimer, callback.bind(undefined, ...values));
      host.schedule(lastTimer, Math.max(Number(delay) || 0, 0));
      return lastTimer;
    },
    clearTimeout(id) {
      timers.delete(id);
    },
  });

  // Most scripts never look, and there may be thousands.
  let catalog;
  Object.defineProperty(globalThis, "ALL_TOOLS", { get: () => (catalog ??= parse(host.catalog())) });

  function fail(error) {
    ended = failed = true;
    failure = error;
  }

  function described() {
    if (!failed) return null;
    try {
      const stack = failure instanceof Error ? `\n${failure.stack ?? ""}` : "";
      return (show(failure) + stack).trimEnd().slice(0, ERROR_LENGTH).toWellFormed();
    } catch {
      return "the script threw a value that cannot be shown";
    }
  }

  const controls = {
    begin(request, names) {
      const { source, most_calls } = parse(request);
      mostCalls = most_calls;
      for (const name of parse(names)) tools[name] = tool(name);
      return source;
    },
    watch(promise) {
      promise.then(() => (ended = true), fail);
    },
    settle(result) {
      const { id, value, error } = parse(result);
      const { resolve, reject } = calls.get(id);
      calls.delete(id);
      if (error === undefined) resolve(value);
      else reject(error);
      sendQueued();
    },
    due(id) {
      const callback = timers.get(id) ?? (() => {});
      timers.delete(id);
      return callback;
    },
    state: () => (ended ? "ended" : calls.size || timers.size ? "waiting" : "idle"),
    fail,
    ending: (last) => `{"type":"End","error":${stringify(described())},"last":${last}}`,
  };
  return (name) => controls[name];
})();
