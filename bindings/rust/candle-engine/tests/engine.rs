//! The engine against candle's Llama, and libattn's `candle` module against candle's own operations.
//! They run on the GPU in a build with the feature `cuda`.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
use candle_engine::model::Model;
use candle_engine::runner::{Runner, pad};
use candle_engine::scheduler::{Request, Scheduler};
use candle_engine::{Limits, baseline, serve, weights};
use candle_transformers::models::llama::Config;
use libattn::candle::{Backend, raw};
use libattn::{ErrorKind, MergeArgs, Partial, PlanDesc};

/// Requests have to wait for pages and for room, and prompts need several steps.
const LIMITS: Limits = Limits { requests: 3, tokens: 24, length: 80, page_size: 16, pages: 8 };

/// Opening a device waits for the whole GPU, which would ruin another test's capture.
fn device() -> Result<(MutexGuard<'static, ()>, Device)> {
    static TURN: Mutex<()> = Mutex::new(());
    Ok((TURN.lock().unwrap_or_else(PoisonError::into_inner), candle_engine::device()?))
}

fn tiny() -> Config {
    Config {
        hidden_size: 256,
        intermediate_size: 64,
        vocab_size: 500,
        num_hidden_layers: 2,
        num_attention_heads: 4,
        num_key_value_heads: 2,
        max_position_embeddings: LIMITS.length,
        ..weights::smollm2_shape()
    }
}

fn requests() -> Vec<Request> {
    let mut tokens = weights::noise().map(|bits| bits % 500);
    let request = |(prompt_len, max_new_tokens)| Request {
        prompt: tokens.by_ref().take(prompt_len).collect(),
        max_new_tokens,
        stop_token: None,
    };
    [(1, 20), (60, 9), (17, 1), (5, 12), (5, 12), (33, 30), (2, 3)].map(request).into()
}

fn dtype_on(device: &Device) -> DType {
    if device.is_cpu() { DType::F32 } else { DType::F16 }
}

#[test]
fn the_engine_gives_the_tokens_of_candles_llama() -> Result<()> {
    let ((_turn, device), config, requests) = (device()?, tiny(), requests());
    let weights = weights::random(&config, dtype_on(&device), &device)?;
    let mut runner = Runner::new(Model::load(&weights, &config, LIMITS)?);
    if device.is_cuda() {
        runner.capture()?;
    }
    let mut answers = serve(&mut runner, &requests)?;
    assert!(requests.iter().zip(&answers).all(|(r, answer)| answer.len() == r.max_new_tokens));
    let verdict = baseline::judge(&weights, &config, &requests, &answers)?;
    assert!(verdict.shortfall <= if device.is_cpu() { 0.0 } else { 0.02 }, "{verdict:?}");

    let stopping = Request { stop_token: Some(answers[0][0]), ..requests[0].clone() };
    assert_eq!(serve(&mut runner, &[stopping])?, [&answers[0][..1]]);

    answers[1].reverse();
    assert!(baseline::judge(&weights, &config, &requests, &answers)?.shortfall > 1.0);
    Ok(())
}

#[test]
fn the_padding_of_a_graph_changes_no_token() -> Result<()> {
    let (config, requests) = (tiny(), requests());
    let weights = weights::random(&config, DType::F32, &Device::Cpu)?;
    let mut runner = Runner::new(Model::load(&weights, &config, LIMITS)?);
    runner.step(pad(Default::default(), LIMITS))?;
    let mut scheduler = Scheduler::new(LIMITS, &requests)?;
    while let Some(batch) = scheduler.next_batch() {
        let real = batch.kv_lens.len();
        scheduler.accept(&runner.step(pad(batch, LIMITS))?[..real]);
    }
    assert_eq!(scheduler.into_answers(), serve(&mut runner, &requests)?);
    Ok(())
}

/// Values in [-1, 1] that fp16 holds exactly.
fn values(shape: (usize, usize, usize), device: &Device) -> Result<Tensor> {
    let values = weights::noise().map(|bits| (bits % 513) as f32 / 256.0 - 1.0);
    let flat = Tensor::from_iter(values.take(shape.0 * shape.1 * shape.2), device)?;
    Ok(flat.reshape(shape)?.to_dtype(dtype_on(device))?)
}

fn plan_desc(device: &Device, page_size: usize) -> Result<PlanDesc<'static>> {
    Ok(PlanDesc {
        q_heads: 2,
        dim_qk: 64,
        q_dtype: dtype_on(device).try_into()?,
        page_size,
        max_requests: 1,
        max_tokens: 16,
        max_kv_len: 16,
        ..Default::default()
    })
}

fn assert_close(got: &Tensor, want: &Tensor) -> Result<()> {
    let difference = (got.to_dtype(DType::F32)? - want.to_dtype(DType::F32)?)?;
    let squares = difference.sqr()?.sum_all()? / want.to_dtype(DType::F32)?.sqr()?.sum_all()?;
    let error = squares?.to_scalar::<f32>()?.sqrt();
    assert!(error < if got.dtype() == DType::F32 { 1e-5 } else { 1e-3 }, "{error}");
    Ok(())
}

#[test]
fn strided_tensors_ragged_and_through_copied_pages() -> Result<()> {
    let (_turn, device) = device()?;
    let backend = Backend::new(&device)?;
    let by_head = values((6, 11, 64), &device)?.narrow(1, 1, 10)?.chunk(3, 0)?;
    let exact = |index: usize| by_head[index].to_dtype(DType::F32)?.contiguous();
    let scores = (exact(0)?.matmul(&exact(1)?.t()?)? / 8.0)?;
    let want = candle_nn::ops::softmax_last_dim(&scores)?.matmul(&exact(2)?)?.transpose(0, 1)?;
    let [q, k, v] = [0, 1, 2].map(|index| by_head[index].transpose(0, 1).unwrap());
    let (offsets, lens) = (Tensor::new(&[0u32, 10], &device)?, Tensor::new(&[10i64], &device)?);

    let mut ragged = backend.plan(&plan_desc(&device, 0)?)?;
    assert_close(&ragged.schedule(&offsets, &lens)?.run_ragged(&q, &k, &v)?, &want)?;

    let mut paged = backend.plan(&plan_desc(&device, 16)?)?;
    let mut cache = backend.cache([2, 16, 2, 64], q.dtype())?;
    let second_page = Tensor::new(&[1u32], &device)?;
    cache.write(&Tensor::arange(0u32, 10, &device)?, &k, &v)?;
    cache.copy_pages(&second_page.zeros_like()?, &second_page)?;
    let mut step = paged.schedule(&offsets, &lens)?;
    lens.slice_set(&lens.zeros_like()?, 0, 0)?; // The step has a copy.
    assert_close(&step.run(&q, &cache, &second_page.unsqueeze(0)?)?, &want)?;
    Ok(backend.check()?)
}

#[test]
fn wrong_tensors_and_pages_are_refused() -> Result<()> {
    let (_turn, device) = device()?;
    let backend = Backend::new(&device)?;
    let mut plan = backend.plan(&plan_desc(&device, 16)?)?;
    let cache = backend.cache([1, 16, 2, 64], dtype_on(&device))?;
    let (offsets, lens) = (Tensor::new(&[0u32, 2], &device)?, Tensor::new(&[2u32], &device)?);
    let mut step = plan.schedule(&offsets, &lens)?;
    let (q, table) = (values((2, 2, 64), &device)?, Tensor::new(&[[0u32]], &device)?);
    for (wrong, words) in [
        (q.reshape((4, 1, 64))?, "q has shape [4, 1, 64], but must be [_, 2, 64]"),
        (q.to_dtype(DType::BF16)?, "q holds Bf16"),
        (q.to_dtype(DType::F64)?, "no tensors of F64"),
        (values((2, 64, 2), &device)?.t()?, "contiguous()"),
        (values((1, 1, 64), &device)?.broadcast_as((2, 2, 64))?, "contiguous()"),
        (Var::from_tensor(&q)?.into_inner(), "no backward pass"),
    ] {
        let error = step.run(&wrong, &cache, &table).unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.message().contains(words), "{error}");
    }

    let outside = Tensor::new(&[[7u32]], &device)?;
    let error = step.run(&q, &cache, &outside).and_then(|_| backend.check()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Metadata);
    Ok(backend.check()?)
}

#[test]
fn raw_buffers_reach_the_rest_of_the_api() -> Result<()> {
    let (_turn, device) = device()?;
    let backend = Backend::new(&device)?;
    let parts = values((6, 2, 64), &device)?.chunk(2, 0)?;
    let (out, lse) = (parts[0].zeros_like()?, Tensor::zeros((3, 2), DType::F32, &device)?);
    // SAFETY: the tensors outlive the call on their own stream, and only it touches `out`.
    unsafe {
        let lse = raw::buffer(&lse)?;
        let partials = &[
            Partial { out: raw::buffer(&parts[0])?, lse },
            Partial { out: raw::buffer(&parts[1])?, lse },
        ];
        let out = raw::buffer_mut(&out)?;
        let args =
            MergeArgs { partials, num_tokens: 3, heads: 2, dim: 64, out, ..Default::default() };
        backend.handle().merge(args, raw::stream(&device)?)?;
    }
    assert_close(&out, &((&parts[0] + &parts[1])? / 2.0)?)
}
