// Runs in Node and in the browser: one pipeline, loaded with no option, and the time of its answer.
export default async function answer(library, task, folder, input) {
  library.env.allowRemoteModels = false;
  library.env.allowLocalModels = true;
  const run = await library.pipeline(task, folder);
  const given = Array.isArray(input) ? Float32Array.from(input) : input;
  const options = task === "feature-extraction" ? {} : { max_new_tokens: 12, do_sample: false };
  const times = [];
  let result;
  for (let turn = 0; turn < (task === "feature-extraction" ? 9 : 2); turn++) {
    const start = performance.now();
    result = await run(given, options);
    times.push(performance.now() - start);
  }
  const output = result.data ? Array.from(result.data) : (result.text ?? result[0].generated_text);
  const logits = task === "text-generation" ? (await run.model(run.tokenizer(input))).logits : null;
  return { output, ms: Math.min(...times), logits: logits && Array.from(logits.data.slice(-logits.dims[2])) };
}
