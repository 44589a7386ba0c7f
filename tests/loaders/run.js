// node run.js node|browser TASK FOLDER < input.json
import { readFileSync } from "node:fs";
import { basename, dirname } from "node:path";
import answer from "./answer.js";
import { inChromium } from "./browser.js";

const [place, task, folder] = process.argv.slice(2);
const given = [task, basename(folder), JSON.parse(readFileSync(0, "utf8"))];

async function inNode() {
  const library = await import("@huggingface/transformers");
  library.env.localModelPath = dirname(folder);
  return answer(library, ...given);
}

console.log(JSON.stringify(await (place === "node" ? inNode() : inChromium(dirname(folder), "answer.js", given))));
