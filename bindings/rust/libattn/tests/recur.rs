//! The gated delta rule, on the CPU, with results that can be worked out by hand.

use libattn::*;

const NOW: Stream = Stream::DEFAULT;
const INPUTS: &[f32; 3] = &[32.0; 3];
const ZEROS: &[f32; 3] = &[0.0; 3];
const LAST_TAP: &[f32; 12] = &[0., 0., 0., 1., 0., 0., 0., 1., 0., 0., 0., 1.];

fn desc() -> RecurDesc<'static> {
    RecurDesc {
        v_heads: 1,
        dim_k: 1,
        dtype: DType::F32,
        max_requests: 2,
        max_tokens: 3,
        max_draft_len: 2,
        conv_width: 4,
        norm_eps: 1e-12,
        ..Default::default()
    }
}

fn state<'a>(backend: &Backend, recurrent: &'a mut [f32], conv: &'a mut [f32]) -> State<'a> {
    let desc = StateDesc {
        num_slots: recurrent.len(),
        v_heads: 1,
        dim_k: 1,
        conv_channels: 3,
        conv_rows: conv.len() / recurrent.len() / 3,
        recurrent: recurrent.into(),
        conv: conv.into(),
        ..Default::default()
    };
    backend.state(desc).unwrap()
}

/// A draft of two tokens and a request of one.
fn batch() -> Batch<'static> {
    Batch { num_requests: 2, q_offsets: (&[0, 2, 3]).into(), ..Default::default() }
}

/// The convolution passes each input on, and the decay and beta are 1/2, so a state s becomes
/// s / 4 + 16.
fn args(out: &mut [f32]) -> RecurArgs<'_> {
    RecurArgs {
        num_requests: 2,
        num_tokens: 3,
        q: INPUTS.into(),
        k: INPUTS.into(),
        v: INPUTS.into(),
        a: ZEROS.into(),
        b: ZEROS.into(),
        a_log: ZEROS.into(),
        dt_bias: ZEROS.into(),
        conv_weight: LAST_TAP.into(),
        slots: (&[1, 0]).into(),
        is_draft: [true, false].as_slice().into(),
        out: out.into(),
        ..Default::default()
    }
}

#[track_caller]
fn assert_close(got: &[f32], want: &[f32]) {
    assert_eq!(got.len(), want.len());
    assert!(got.iter().zip(want).all(|(a, b)| (a - b).abs() < 1e-5), "{got:?} != {want:?}");
}

#[test]
fn stores_a_draft_apart() -> Result<()> {
    let backend = Backend::cpu()?;
    let plan = backend.recur_plan(&desc())?;
    let mut workspace = Workspace::host(plan.workspace_size());
    let (mut recurrent, mut conv, mut drafts, mut out) = ([8., 4.], [0.; 18], [0.; 4], [0.; 3]);
    plan.schedule(&batch(), &mut workspace, NOW)?.run(
        &mut state(&backend, &mut recurrent, &mut conv),
        Some(&mut state(&backend, &mut drafts, &mut [0.; 36])),
        args(&mut out),
        NOW,
    )?;
    assert_close(&out, &[17.0, 20.25, 18.0]);
    assert_close(&recurrent, &[18.0, 4.0]);
    assert_close(&drafts, &[17.0, 20.25, 0.0, 0.0]);
    assert_close(&conv[3..12], &[0., 0., 0., 32., 32., 32., 0., 0., 0.]);
    Ok(())
}

#[test]
fn stores_a_draft_in_columns() -> Result<()> {
    let backend = Backend::cpu()?;
    let plan = backend.recur_plan(&desc())?;
    let mut workspace = Workspace::host(plan.workspace_size());
    let mut step = plan.schedule(&batch(), &mut workspace, NOW)?;
    let (mut recurrent, mut conv, mut out) = ([8., 0., 4.], [0.; 36], [0.; 3]);
    let mut run = |accepted: &[i32]| {
        let slots = (&[1, 2, 0, -1]).into();
        let args = RecurArgs { slots, accepted: accepted.into(), ..args(&mut out) };
        step.run(&mut state(&backend, &mut recurrent, &mut conv), None, args, NOW)
    };
    run(&[2, 0])?;
    assert_eq!(run(&[3, 0]).unwrap_err().kind(), ErrorKind::Metadata);
    assert_close(&recurrent, &[20.5, 17.0, 20.25]);
    Ok(())
}

#[test]
fn describes_and_explains_a_plan() -> Result<()> {
    let backend = Backend::cpu()?;
    let described = backend.recur_plan(&desc())?.describe()?;
    let resolved = RecurDesc {
        k_heads: 1,
        dim_v: 1,
        state_dtype: Some(DType::F32),
        max_query_len: 3,
        scale: 1.0,
        decode_kernel: Some("cpu_recur"),
        ..desc()
    };
    assert_eq!(described, resolved);
    let mut kernels = backend.explain_recur(Some(&desc()))?;
    kernels.retain(|kernel| kernel.verdict == Verdict::Chosen);
    assert_eq!(kernels.iter().map(|kernel| &kernel.name).collect::<Vec<_>>(), ["cpu_recur"]);
    Ok(())
}

#[test]
fn a_captured_call_runs_once_and_holds_the_state_before() -> Result<()> {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("recur.capture");
    let backend = Backend::cpu()?;
    let plan = backend.recur_plan(&desc())?;
    let mut workspace = Workspace::host(plan.workspace_size());
    let (mut recurrent, mut conv, mut out) = ([8.0, 4.0], [0.0; 18], [0.0; 3]);
    let args = RecurArgs { is_draft: Default::default(), ..args(&mut out) };
    let mut slots = state(&backend, &mut recurrent, &mut conv);
    let mut step = plan.schedule(&batch(), &mut workspace, NOW)?;
    step.run_and_capture(&mut slots, None, args, &CaptureDesc::new(&path), NOW)?;
    drop(slots);
    assert_close(&recurrent, &[18.0, 20.25]);
    let before = [4f32.to_le_bytes(), 8f32.to_le_bytes()].concat();
    assert!(std::fs::read(path).unwrap().windows(8).any(|bytes| bytes == before));
    Ok(())
}
