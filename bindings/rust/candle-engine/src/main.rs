//! Serves some prompts, and compares the tokens and the speed with those of candle's own Llama.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Error, Result, ensure};
use candle_core::{DType, Device};
use candle_engine::model::Model;
use candle_engine::runner::Runner;
use candle_engine::scheduler::Request;
use candle_engine::{Limits, baseline, serve, weights};
use tokenizers::Tokenizer;

const USAGE: &str = "\
usage: candle-engine --model FOLDER [OPTION]... [QUESTION]...
       candle-engine [--requests 32] [--prompt-tokens 128] [OPTION]...

FOLDER holds SmolLM2-135M-Instruct. Without it, the weights and the prompts are random.

  --new-tokens N   The longest answer. The default is 64.
  --cpu            Use the CPU, even in a build with the feature `cuda`.
  --no-graph       On a GPU, launch each kernel in place of one graph for the step.";

const QUESTIONS: [&str; 4] = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Why is the sky blue by day, and red at sunset? Explain it to a child of seven.",
    "Name three primes.",
];

const PAGE_SIZE: usize = 16;

struct Options {
    model: Option<PathBuf>,
    questions: Vec<String>,
    requests: usize,
    prompt_tokens: usize,
    new_tokens: usize,
    cpu: bool,
    graph: bool,
}

fn parse() -> Result<Options> {
    let mut arguments = pico_args::Arguments::from_env();
    if arguments.contains(["-h", "--help"]) {
        println!("{USAGE}");
        std::process::exit(0);
    }
    let options = Options {
        model: arguments.opt_value_from_str("--model")?,
        requests: arguments.opt_value_from_str("--requests")?.unwrap_or(32),
        prompt_tokens: arguments.opt_value_from_str("--prompt-tokens")?.unwrap_or(128),
        new_tokens: arguments.opt_value_from_str("--new-tokens")?.unwrap_or(64),
        cpu: arguments.contains("--cpu"),
        graph: !arguments.contains("--no-graph"),
        questions: arguments.finish().iter().map(|text| text.to_string_lossy().into()).collect(),
    };
    let is_question = |text: &String| options.model.is_some() && !text.starts_with('-');
    ensure!(options.requests > 0 && options.questions.iter().all(is_question), "{USAGE}");
    Ok(options)
}

fn chats(options: &Options, tokenizer: &Tokenizer) -> Result<Vec<Request>> {
    let given: Vec<_> = options.questions.iter().map(String::as_str).collect();
    let questions = if given.is_empty() { &QUESTIONS[..] } else { &given };
    let request = |question| {
        let text = format!("<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n");
        Ok(Request {
            prompt: tokenizer.encode(text, false).map_err(Error::msg)?.get_ids().to_vec(),
            max_new_tokens: options.new_tokens,
            stop_token: tokenizer.token_to_id("<|im_end|>"),
        })
    };
    questions.iter().map(request).collect()
}

fn random_requests(options: &Options, vocabulary: usize) -> Vec<Request> {
    let mut tokens = weights::noise().map(|bits| bits % vocabulary as u32);
    let request = |_| Request {
        prompt: tokens.by_ref().take(options.prompt_tokens).collect(),
        max_new_tokens: options.new_tokens,
        stop_token: None,
    };
    (0..options.requests).map(request).collect()
}

fn limits_for(requests: &[Request]) -> Limits {
    let length = requests.iter().map(Request::longest).max().unwrap_or(1);
    let requests = requests.len().min(64);
    let pages = requests * length.div_ceil(PAGE_SIZE);
    Limits { requests, tokens: 256, length, page_size: PAGE_SIZE, pages }
}

fn main() -> Result<()> {
    let options = parse()?;
    let device = if options.cpu { Device::Cpu } else { candle_engine::device()? };
    let dtype = device.bf16_default_to_f32();
    let (config, weights, tokenizer) = match &options.model {
        Some(folder) => {
            let (config, weights) = weights::load(folder, dtype, &device)?;
            let tokenizer = Tokenizer::from_file(folder.join("tokenizer.json"));
            (config, weights, Some(tokenizer.map_err(Error::msg)?))
        }
        None => {
            let config = weights::smollm2_shape();
            let weights = weights::random(&config, dtype, &device)?;
            (config, weights, None)
        }
    };
    let requests = match &tokenizer {
        Some(tokenizer) => chats(&options, tokenizer)?,
        None => random_requests(&options, config.vocab_size),
    };

    let mut runner = Runner::new(Model::load(&weights, &config, limits_for(&requests))?);
    let use_graph = options.graph && device.is_cuda();
    if use_graph {
        runner.capture()?;
    }
    if device.is_cuda() {
        // Both load their kernels on first use.
        baseline::judge(&weights, &config, &requests, &serve(&mut runner, &requests)?)?;
    }
    let start = Instant::now();
    let answers = serve(&mut runner, &requests)?;
    let time = start.elapsed();
    drop(runner);
    let verdict = baseline::judge(&weights, &config, &requests, &answers)?;

    if let Some(tokenizer) = tokenizer {
        for answer in &answers {
            println!("{}\n", tokenizer.decode(answer, true).map_err(Error::msg)?);
        }
    }
    let tokens: usize = answers.iter().map(Vec::len).sum();
    let graph = if use_graph { ", one graph" } else { "" };
    println!("{} requests, {tokens} new tokens, {dtype:?}{graph}", requests.len());
    println!("libattn:        {:9.1} tokens/s", tokens as f64 / time.as_secs_f64());
    println!("candle's Llama: {:9.1} tokens/s", tokens as f64 / verdict.time.as_secs_f64());
    println!(
        "It chooses {} of these tokens, and prefers another by at most {:.4} standard deviations.",
        verdict.same, verdict.shortfall
    );
    // A token that was picked at random would fall short by about 4.
    let rounding = if dtype == DType::F32 { 1e-3 } else { 0.25 };
    ensure!(verdict.shortfall <= rounding, "that is more than rounding explains");
    Ok(())
}
