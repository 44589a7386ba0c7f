// node run.js node|browser TASK FOLDER < input.json
import { createReadStream, existsSync, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { basename, dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { answer } from "./answer.js";

const [place, task, folder] = process.argv.slice(2);
const input = JSON.parse(readFileSync(0, "utf8"));
const here = dirname(fileURLToPath(import.meta.url));

async function inNode() {
  const library = await import("@huggingface/transformers");
  library.env.localModelPath = dirname(folder);
  return answer(library, task, basename(folder), input);
}

function serve(request, response) {
  const path = new URL(request.url, "http://localhost").pathname;
  const file = path.startsWith("/models/") ? join(dirname(folder), path.slice(8)) : join(here, path);
  if (path === "/") return response.writeHead(200, { "content-type": "text/html" }).end("<title>loader</title>");
  if (!existsSync(file)) return response.writeHead(404).end();
  const types = { js: "text/javascript", mjs: "text/javascript", wasm: "application/wasm" };
  response.writeHead(200, { "content-type": types[file.split(".").pop()] ?? "application/octet-stream" });
  createReadStream(file).pipe(response);
}

async function inBrowser() {
  const { chromium } = await import("playwright-core");
  const server = createServer(serve);
  await new Promise((ready) => server.listen(0, "127.0.0.1", ready));
  const browser = await chromium.launch({ executablePath: process.env.CHROMIUM });
  try {
    const page = await browser.newPage();
    await page.goto(`http://127.0.0.1:${server.address().port}/`);
    return await page.evaluate(
      async (given) => {
        const library = await import("/node_modules/@huggingface/transformers/dist/transformers.js");
        library.env.backends.onnx.wasm.wasmPaths = "/node_modules/onnxruntime-web/dist/";
        library.env.useBrowserCache = false;
        return (await import("/answer.js")).answer(library, ...given);
      },
      [task, basename(folder), input],
    );
  } finally {
    await browser.close();
    server.close();
  }
}

console.log(JSON.stringify(await (place === "node" ? inNode() : inBrowser())));
