//! A user's program, which `check` builds outside the tree, with a libattn that has no Flatbuffers.

use std::path::Path;

use libattn::*;

fn main() -> Result<()> {
    let backend = Backend::new(&BackendDesc {
        device_type: DeviceType::Cpu,
        profile: Some(Path::new("tuned.profile")),
        ..Default::default()
    })?;
    assert!(backend.info().profile_note.contains("without Flatbuffers"));
    let plan = backend.plan(&PlanDesc {
        q_heads: 1,
        dim_qk: 8,
        q_dtype: DType::F32,
        max_requests: 1,
        max_tokens: 1,
        max_kv_len: 2,
        ..Default::default()
    })?;
    let mut workspace = Workspace::host(plan.workspace_size());
    let batch = Batch {
        num_requests: 1,
        q_offsets: (&[0, 1]).into(),
        kv_lens: (&[2]).into(),
        ..Default::default()
    };
    let mut step = plan.schedule(&batch, &mut workspace, Stream::DEFAULT)?;

    fn args(out: &mut [f32]) -> RunArgs<'_> {
        RunArgs {
            num_tokens: 1,
            kv_tokens: 2,
            q: (&[1f32; 8]).into(),
            k: (&[1f32; 16]).into(),
            v: [[2f32; 8], [4f32; 8]].as_flattened().into(),
            out: out.into(),
            ..Default::default()
        }
    }
    let mut out = [0f32; 8];
    step.run(None, args(&mut out), Stream::DEFAULT)?;
    assert_eq!(out, [3.0; 8]);
    let file = CaptureDesc::new("run.capture");
    let refusal = step.capture(None, args(&mut out), &file, Stream::DEFAULT).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unsupported);
    Ok(())
}
