//! Each call, on the CPU, with results that can be worked out by hand.

use std::sync::atomic::{AtomicU64, Ordering};

use libattn::*;

const DIM: usize = 8;
const NOW: Stream = Stream::DEFAULT;

fn rows(values: &[f32]) -> Vec<f32> {
    values.iter().flat_map(|&value| [value; DIM]).collect()
}

#[track_caller]
fn assert_close(got: &[f32], want: &[f32]) {
    assert_eq!(got.len(), want.len());
    assert!(got.iter().zip(want).all(|(a, b)| (a - b).abs() < 1e-5), "{got:?} != {want:?}");
}

#[track_caller]
fn assert_invalid<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
    assert!(error.message().contains(words), "{error}");
}

fn plan_desc() -> PlanDesc<'static> {
    PlanDesc {
        q_heads: 1,
        dim_qk: DIM,
        q_dtype: DType::F32,
        max_requests: 2,
        max_tokens: 2,
        max_kv_len: 4,
        ..Default::default()
    }
}

/// Two pages of two tokens.
fn cache_desc(k: BufferMut<'_>) -> CacheDesc<'_> {
    CacheDesc { num_pages: 2, page_size: 2, kv_heads: 1, dim_qk: DIM, k, ..Default::default() }
}

/// One query over two ragged keys that it scores alike, and whose values are 2 and 4.
fn attend(plan: &Plan<'_>, args: RunArgs<'_>) -> Result<()> {
    let (k, v) = (rows(&[0.0, 0.0]), rows(&[2.0, 4.0]));
    let mut workspace = Workspace::host(plan.workspace_size());
    let batch = Batch {
        num_requests: 1,
        q_offsets: (&[0i64, 1]).into(),
        kv_lens: (&[2]).into(),
        ..Default::default()
    };
    let args = RunArgs { num_tokens: 1, kv_tokens: 2, k: (&k).into(), v: (&v).into(), ..args };
    plan.schedule(&batch, &mut workspace, NOW)?.run(None, args, NOW)
}

fn query(out: BufferMut<'_>) -> RunArgs<'_> {
    RunArgs { q: (&[1f32; DIM]).into(), out, ..Default::default() }
}

#[test]
fn backend_describes_itself() {
    let desc = BackendDesc { device_type: DeviceType::Cpu, threads: 3, ..Default::default() };
    let backend = Backend::new(&desc).unwrap();
    assert_eq!((backend.info().device_type, backend.info().threads), (DeviceType::Cpu, 3));
    assert!(!backend.info().name.is_empty());
    assert_eq!(DeviceType::Cpu.count(), Ok(1));
}

#[test]
fn threads_share_a_plan_and_a_sink_joins_the_denominator() {
    fn shared<T: Send + Sync>() {}
    shared::<(Backend, Plan, Cache, Step, Workspace, RunArgs, Stream, Error)>();

    let backend = Backend::cpu().unwrap();
    let plan = &backend.plan(&plan_desc()).unwrap();
    std::thread::scope(|scope| {
        for weight in [1f32, 2.0, 4.0] {
            scope.spawn(move || {
                let (mut out, mut lse, sinks) = ([0f32; DIM], [0f32], [weight.ln()]);
                let args = query((&mut out).into());
                let args = RunArgs { lse: (&mut lse).into(), sinks: (&sinks).into(), ..args };
                attend(plan, args).unwrap();
                assert_close(&out, &[6.0 / (2.0 + weight); DIM]);
                assert_close(&lse, &[(2.0 + weight).ln()]);
            });
        }
    });
}

#[test]
fn cache_writes_copies_and_gathers_rows_that_hold_k_then_v() {
    let backend = Backend::cpu().unwrap();
    let mut pages = [0f32; 4 * 2 * DIM];
    let k = BufferMut::from(&mut pages).with_strides(Strides { page: 32, token: 16, head: 16 });
    let mut cache = backend.cache(CacheDesc { v_offset: DIM, ..cache_desc(k) }).unwrap();

    let (k, v) = (rows(&[1.0, 2.0]), rows(&[3.0, 4.0]));
    let write = WriteArgs {
        num_tokens: 2,
        slots: (&[1i64, 0]).into(),
        k: (&k).into(),
        v: (&v).into(),
        ..Default::default()
    };
    cache.write(write, NOW).unwrap();
    let copy = CopyArgs {
        num_pairs: 1,
        whole_pages: true,
        sources: (&[0]).into(),
        destinations: (&[1]).into(),
        ..Default::default()
    };
    cache.copy(copy, NOW).unwrap();
    let mut gathered = [0f32; 2 * DIM];
    let gather = GatherArgs {
        num_requests: 1,
        num_tokens: 2,
        page_table: PageTable { pages: (&[1]).into(), columns: 1, ..Default::default() },
        offsets: (&[0, 2]).into(),
        v: (&mut gathered).into(),
        ..Default::default()
    };
    cache.gather(gather, NOW).unwrap();

    drop(cache);
    assert_close(&gathered, &rows(&[4.0, 3.0]));
    assert_close(&pages, &rows(&[2.0, 4.0, 1.0, 3.0, 2.0, 4.0, 1.0, 3.0]));
}

#[test]
fn an_engine_holds_its_backend_plan_and_caches() {
    struct Engine {
        backend: Backend,
        plan: Plan<'static>,
        caches: Vec<Cache<'static>>,
    }
    let backend = Backend::cpu().unwrap();
    let desc = || CacheDesc { v_offset: 4 * DIM, ..cache_desc(BufferMut::default()) };
    assert_invalid(backend.owning_cache(desc(), vec![0f32; 7 * DIM]), "v");
    let engine = Engine {
        plan: backend.plan(&PlanDesc { page_size: 2, ..plan_desc() }).unwrap(),
        caches: vec![backend.owning_cache(desc(), vec![0f32; 8 * DIM]).unwrap()],
        backend,
    };

    let serve = move || {
        let Engine { backend, plan, mut caches } = engine;
        drop(backend);
        let (k, v, mut out) = (rows(&[0.0, 0.0]), rows(&[2.0, 4.0]), [0f32; DIM]);
        let (slots, k, v) = ((&[2, 3]).into(), (&k).into(), (&v).into());
        caches[0].write(WriteArgs { num_tokens: 2, slots, k, v, ..Default::default() }, NOW)?;
        let (q_offsets, kv_lens) = ((&[0, 1]).into(), (&[2]).into());
        let batch = Batch { num_requests: 1, q_offsets, kv_lens, ..Default::default() };
        let table = PageTable { pages: (&[1]).into(), columns: 1, ..Default::default() };
        let args = RunArgs { num_tokens: 1, page_table: Some(table), ..query((&mut out).into()) };
        let mut workspace = Workspace::host(plan.workspace_size());
        plan.schedule(&batch, &mut workspace, NOW)?.run(Some(&caches[0]), args, NOW)?;
        Ok::<_, Error>(out)
    };
    assert_close(&std::thread::spawn(serve).join().unwrap().unwrap(), &rows(&[3.0]));
}

#[test]
fn write_norms_q_alone_and_turns_each_pair_by_its_axis() {
    let backend = Backend::cpu().unwrap();
    let mut pages = [0f32; 4 * DIM];
    let mut cache =
        backend.cache(CacheDesc { dim_v: DIM, ..cache_desc((&mut pages).into()) }).unwrap();
    // Position 0 does not turn, and position 1 turns by a half.
    let cos_sin =
        [1f32, 1.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0, -1.0, -1.0, -1.0, -1.0, 0.0, 0.0, 0.0, 0.0];
    let (mut q, weight) = ([3f32; DIM], [4f32; DIM]);
    let write = WriteArgs {
        num_tokens: 1,
        q: (&mut q).into(),
        q_heads: 1,
        q_norm: Some(Norm::OnePlusWeight),
        q_norm_weight: (&weight).into(),
        norm_eps: 16.0,
        rotary: Some(Rotary::Interleaved),
        cos_sin: (&cos_sin).into(),
        positions: (&[0, 1, 0]).into(),
        mrope_sections: [1, 2, 1],
        ..Default::default()
    };
    cache.write(write, NOW).unwrap();
    assert_close(&q, &[3.0, 3.0, -3.0, -3.0, -3.0, -3.0, 3.0, 3.0]);
}

#[test]
fn a_batch_with_no_keys_may_have_an_empty_page_table() {
    let backend = Backend::cpu().unwrap();
    let (mut pages, mut out) = ([0f32; 4 * DIM], [1f32; DIM]);
    let cache = backend.cache(cache_desc((&mut pages).into())).unwrap();
    let plan = backend.plan(&PlanDesc { page_size: 2, ..plan_desc() }).unwrap();
    let mut workspace = Workspace::host(plan.workspace_size());
    let batch = Batch {
        num_requests: 1,
        q_offsets: (&[0, 1]).into(),
        kv_lens: (&[0]).into(),
        ..Default::default()
    };
    let table = PageTable { pages: (&[0i32; 0]).into(), columns: 2, ..Default::default() };
    let args = RunArgs { num_tokens: 1, page_table: Some(table), ..query((&mut out).into()) };
    plan.schedule(&batch, &mut workspace, NOW).unwrap().run(Some(&cache), args, NOW).unwrap();
    assert_close(&out, &[0.0; DIM]);
}

#[test]
fn merge_weighs_by_lse_in_place() {
    let (mut out, mut lse, other_lse) = ([1f32; DIM], [0f32], [3f32.ln()]);
    let args = MergeArgs {
        partials: &[Partial { out: (&[5f32; DIM]).into(), lse: (&other_lse).into() }],
        in_place: true,
        num_tokens: 1,
        heads: 1,
        dim: DIM,
        out: (&mut out).into(),
        lse: (&mut lse).into(),
        ..Default::default()
    };
    Backend::cpu().unwrap().merge(args, NOW).unwrap();
    assert_close(&out, &[4.0; DIM]);
    assert_close(&lse, &[4f32.ln()]);
}

#[test]
fn explain_names_kernels_that_a_plan_accepts() {
    let backend = Backend::cpu().unwrap();
    let kernels = backend.explain(Some(&plan_desc())).unwrap();
    let chosen = kernels.iter().find(|k| k.verdict == Verdict::Chosen && k.phase == Phase::Decode);
    let chosen = chosen.unwrap();
    assert!(chosen.built && chosen.device_type == DeviceType::Cpu);
    backend.plan(&PlanDesc { decode_kernel: Some(&chosen.name), ..plan_desc() }).unwrap();
    let unknown = backend.plan(&PlanDesc { decode_kernel: Some("no_such"), ..plan_desc() });
    assert!(unknown.unwrap_err().message().contains("no_such"));
    assert_eq!(backend.explain(None).unwrap().len(), kernels.len());
}

#[test]
fn errors_carry_the_message_of_the_library() {
    let backend = Backend::cpu().unwrap();
    let error = backend.plan(&PlanDesc { q_heads: 7, kv_heads: 2, ..plan_desc() }).unwrap_err();
    assert!(error.message().contains("kv_heads"), "{error}");
    assert_eq!(error.to_string(), format!("invalid argument: {}", error.message()));
}

#[test]
fn bad_metadata_is_an_error_and_a_fault() {
    let backend = Backend::cpu().unwrap();
    let plan = backend.plan(&plan_desc()).unwrap();
    let mut workspace = Workspace::host(plan.workspace_size());
    let record = AtomicU64::new(0);
    let batch = Batch {
        num_requests: 2,
        q_offsets: (&[0, 1, 2]).into(),
        kv_lens: (&[1, 99]).into(),
        status: (&record).into(),
        ..Default::default()
    };
    assert_eq!(plan.schedule(&batch, &mut workspace, NOW).unwrap_err().kind(), ErrorKind::Metadata);
    let fault = check_status(record.load(Ordering::Relaxed)).unwrap_err().fault().unwrap();
    assert_eq!((fault.kind, fault.index), (FaultKind::KvLen, 1));
    assert_eq!(check_status(0), Ok(()));
}

#[test]
fn bad_buffers_are_refused_and_left_alone() {
    let backend = Backend::cpu().unwrap();
    let plan = backend.plan(&plan_desc()).unwrap();
    let mut out = [7f32; DIM];
    assert_invalid(attend(&plan, query((&mut out[1..]).into())), "out_bytes");
    assert_invalid(attend(&plan, query((&mut [0i32; DIM]).into())), "out holds I32");
    let paged = BufferMut::from(&mut out).with_strides(Strides { page: 1, ..Default::default() });
    assert_invalid(attend(&plan, query(paged)), "out takes no page stride");
    let sinks = Buffer::from(&[0f32]).with_strides(Strides { head: 1, ..Default::default() });
    assert_invalid(attend(&plan, RunArgs { sinks, ..query((&mut out).into()) }), "no strides");
    // SAFETY: the call refuses it unread.
    let sinks = unsafe { Buffer::from_raw(std::ptr::null(), 1, DType::F32) };
    assert_invalid(attend(&plan, RunArgs { sinks, ..query((&mut out).into()) }), "address 0");
    assert_eq!(out, [7.0; DIM]);

    let mut pages = [0f32; 4 * DIM];
    for (v_offset, words) in [(1, "v_bytes"), (usize::MAX, "v_offset")] {
        let desc = CacheDesc { v_offset, ..cache_desc((&mut pages).into()) };
        assert_invalid(backend.cache(desc), words);
    }
}

#[test]
fn values_that_c_cannot_hold_are_refused() {
    let backend = Backend::cpu().unwrap();
    assert_invalid(backend.plan(&PlanDesc { window: 1 << 32, ..plan_desc() }), "window");
    assert_invalid(backend.plan(&PlanDesc { decode_kernel: Some("a\0"), ..plan_desc() }), "NUL");
}

#[test]
fn a_gpu_is_never_given_a_slice() {
    let backend = Backend::new(&BackendDesc { architecture: Some("sm_90"), ..Default::default() });
    let (backend, mut pages) = (backend.unwrap(), [0f32; 4 * DIM]);
    assert_invalid(backend.cache(cache_desc((&mut pages).into())), "k is host memory");
}

#[test]
fn plan_resolves_its_defaults() {
    let backend = Backend::cpu().unwrap();
    let plan = backend.plan(&PlanDesc { split_keys: 1024, decode_workers: 1, ..plan_desc() });
    let desc = plan.unwrap().describe().unwrap();
    assert_eq!((desc.kv_heads, desc.dim_v, desc.out_dtype), (1, DIM, Some(DType::F32)));
    assert_eq!((desc.decode_kernel, desc.prefill_kernel), (Some("cpu_decode"), None));
    assert_eq!((desc.decode_workers, desc.split_keys), (1, 1024));
    assert_close(&[desc.scale], &[0.353553]);
}

#[test]
fn capture_holds_the_result_and_is_no_profile() {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("call.capture");
    let backend = Backend::cpu().unwrap();
    let plan = backend.plan(&plan_desc()).unwrap();
    let (q, k, v, mut out) = (rows(&[1.0]), rows(&[0.0, 0.0]), rows(&[2.0, 4.0]), rows(&[0.0]));
    let mut workspace = Workspace::host(plan.workspace_size());
    let batch = Batch {
        num_requests: 1,
        q_offsets: (&[0, 1]).into(),
        kv_lens: (&[2]).into(),
        ..Default::default()
    };
    let inputs = || RunArgs {
        num_tokens: 1,
        kv_tokens: 2,
        q: (&q).into(),
        k: (&k).into(),
        v: (&v).into(),
        ..Default::default()
    };
    let mut step = plan.schedule(&batch, &mut workspace, NOW).unwrap();
    step.run(None, RunArgs { out: (&mut out).into(), ..inputs() }, NOW).unwrap();
    let result: Vec<u8> = rows(&[3.0]).iter().flat_map(|value| value.to_le_bytes()).collect();
    for tensors in [true, false] {
        let args = RunArgs { out: (&mut out).into(), ..inputs() };
        step.capture(None, args, &CaptureDesc { tensors, ..CaptureDesc::new(&path) }, NOW).unwrap();
        let file = std::fs::read(&path).unwrap();
        assert_eq!(file.windows(result.len()).any(|bytes| bytes == result), tensors);
    }

    let error = Backend::new(&BackendDesc { profile: Some(&path), ..Default::default() });
    let error = error.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::File);
    assert!(error.message().contains("not a libattn tuning profile, but a capture"), "{error}");
}
