// Serves this folder and a folder of models on the loopback address, and runs a function on a page in Chromium.
import { createReadStream, existsSync } from "node:fs";
import { createServer } from "node:http";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";

const here = dirname(fileURLToPath(import.meta.url));
const TYPES = { js: "text/javascript", mjs: "text/javascript", wasm: "application/wasm" };

export async function serving(models, action) {
  const server = createServer((request, response) => {
    const path = new URL(request.url, "http://localhost").pathname;
    const file = path.startsWith("/models/") ? join(models, path.slice(8)) : join(here, path);
    if (path === "/") return response.writeHead(200, { "content-type": "text/html" }).end("<title>loader</title>");
    if (!existsSync(file)) return response.writeHead(404).end();
    response.writeHead(200, { "content-type": TYPES[file.split(".").pop()] ?? "application/octet-stream" });
    createReadStream(file).pipe(response);
  });
  await new Promise((ready) => server.listen(0, "127.0.0.1", ready));
  try {
    return await action(`http://127.0.0.1:${server.address().port}`);
  } finally {
    server.close();
  }
}

// Calls the default export of a module of this folder on a page, with Transformers.js and the given arguments.
export async function inChromium(models, module, given, flags = []) {
  const { chromium } = await import("playwright-core");
  const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args: flags });
  try {
    return await serving(models, async (origin) => {
      const page = await browser.newPage();
      await page.goto(origin);
      return page.evaluate(
        async ([module, given]) => {
          const library = await import("/node_modules/@huggingface/transformers/dist/transformers.js");
          library.env.backends.onnx.wasm.wasmPaths = "/node_modules/onnxruntime-web/dist/";
          library.env.useBrowserCache = false;
          return (await import(`/${module}`)).default(library, ...given);
        },
        [module, given],
      );
    });
  } finally {
    await browser.close();
  }
}
