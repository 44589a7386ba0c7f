// node webgpu.js chromium|dawn MODELS < jobs.json
import { readFileSync } from "node:fs";
import { setFlagsFromString } from "node:v8";
import { inChromium, serving } from "./browser.js";
import outputs from "./outputs.js";

const [place, models] = process.argv.slice(2);
const jobs = JSON.parse(readFileSync(0, "utf8"));
// V8 would spend minutes on optimising the runtime's WebAssembly, which only hands these small models to the GPU.
const BASELINE_COMPILER = "--no-wasm-tier-up --no-wasm-dynamic-tiering";

// Chromium takes no software adapter but SwiftShader, which has no float16. Dawn is Chromium's WebGPU, and by itself
// it takes any Vulkan driver. So the browser's builds of both libraries run on it, in a Node that passes for a page.
async function onDawn(origin) {
  setFlagsFromString(BASELINE_COMPILER);
  const dawn = await import("webgpu");
  Object.assign(globalThis, dawn.globals, { window: globalThis, self: globalThis, document: {} });
  Object.defineProperty(globalThis, "navigator", { value: { gpu: dawn.create([]), userAgent: "", vendor: "" } });
  Object.defineProperty(process, "release", { value: {} });
  process.type = "renderer";
  // Dawn's bindings for Node cannot read shared memory, which WebAssembly's is.
  const { writeBuffer } = GPUQueue.prototype;
  GPUQueue.prototype.writeBuffer = function (buffer, offset, data, ...range) {
    return writeBuffer.call(this, buffer, offset, data.slice(), ...range);
  };
  const library = await import("./node_modules/@huggingface/transformers/dist/transformers.js");
  const runtime = "node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.asyncify";
  const wasmPaths = { mjs: new URL(`${runtime}.mjs`, import.meta.url).href, wasm: `${origin}/${runtime}.wasm` };
  Object.assign(library.env.backends.onnx.wasm, { wasmPaths, numThreads: 1 });
  Object.assign(library.env, { localModelPath: "/models/", useWasmCache: false });
  library.env.fetch = (path, options) => fetch(new URL(path, origin), options);
  return outputs(library, jobs);
}

const results = await (place === "dawn"
  ? serving(models, onDawn)
  : inChromium(models, "outputs.js", [jobs], ["--enable-unsafe-webgpu", `--js-flags=${BASELINE_COMPILER}`]));
// Dawn keeps Node running for as long as its instance lives.
process.stdout.write(`${JSON.stringify(results)}\n`, () => process.exit());
