// Loads each folder with no option but logging, and returns its outputs and the operators that were left to the CPU.
const NEW_TOKENS = 4;

export default async function outputs(library, jobs) {
  library.env.allowRemoteModels = false;
  library.env.allowLocalModels = true;
  library.env.backends.onnx.logLevel = "verbose";
  const lines = [];
  for (const level of ["log", "info", "debug", "warn", "error"]) console[level] = (line) => lines.push(String(line));
  const results = {};
  for (const job of jobs) {
    lines.length = 0;
    try {
      results[job.folder] = { ...(await outputsOf(library, job)), placed: placement(lines) };
    } catch (error) {
      results[job.folder] = { error: String(error.stack ?? error) };
    }
  }
  return results;
}

async function outputsOf(library, { folder, kind, ids, mask }) {
  const model = await library[kind].from_pretrained(folder, { session_options: { logSeverityLevel: 0 } });
  const tensor = (rows) => new library.Tensor("int64", rows.flat().map(BigInt), [rows.length, rows[0].length]);
  const inputs = { input_ids: tensor(ids), attention_mask: tensor(mask) };
  const result = kind === "AutoModel" ? await encoded(model, inputs) : await generated(library, model, inputs);
  await model.dispose();
  return result;
}

async function encoded(model, inputs) {
  const [first] = Object.values(await model(inputs));
  return { values: first.tolist() };
}

// The library's own loop makes the first cache, and keeps the later ones on the device.
async function generated(library, model, inputs) {
  const values = [];
  const processors = new library.LogitsProcessorList();
  processors.push((_, logits) => (values.push(logits.tolist()), logits));
  const settings = { max_new_tokens: NEW_TOKENS, do_sample: false, eos_token_id: null, forced_eos_token_id: null };
  const tokens = await model.generate({ ...inputs, ...settings, logits_processor: processors });
  return { values, tokens: tokens.tolist().map((row) => row.map(Number)) };
}

// Reads from the runtime's log which types of operator each provider got.
function placement(lines) {
  const placed = {};
  let provider;
  for (const line of lines.filter((each) => each.includes("VerifyEachNodeIsAssignedToAnEp"))) {
    const heading = line.match(/placed on \[(\w+)\]/);
    const node = line.match(/\]\s+(\w+) \(.*\)/);
    if (heading) placed[(provider = heading[1])] ??= [];
    else if (node && !placed[provider].includes(node[1])) placed[provider].push(node[1]);
  }
  return placed;
}
