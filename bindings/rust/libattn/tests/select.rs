//! An indexer and token-sparse attention over packed rows, on the CPU.

use libattn::*;

const NOW: Stream = Stream::DEFAULT;
const ONE: E4m3 = E4m3(0x38);

fn desc() -> SelectDesc<'static> {
    SelectDesc {
        q_heads: 1,
        dim: 128,
        row_format: RowFormat::Packed132,
        page_size: 4,
        max_requests: 1,
        max_tokens: 1,
        max_kv_len: 4,
        top_k: 2,
        ..Default::default()
    }
}

/// One page of four rows, each of which repeats one value.
fn packed(
    backend: &Backend,
    row_format: RowFormat,
    dim_qk: usize,
    rows: [f32; 4],
) -> Cache<'static> {
    let desc = CacheDesc {
        num_pages: 1,
        page_size: 4,
        kv_heads: 1,
        dim_qk,
        dim_v: dim_qk.min(512),
        row_format,
        ..Default::default()
    };
    let mut cache = backend.owning_cache(desc, vec![E4m3(0); 4 * row_format as usize]).unwrap();
    let k: Vec<f32> = rows.iter().flat_map(|&value| vec![value; dim_qk]).collect();
    let slots = (&[0, 1, 2, 3]).into();
    cache
        .write(WriteArgs { num_tokens: 4, slots, k: (&k).into(), ..Default::default() }, NOW)
        .unwrap();
    cache
}

fn batch() -> Batch<'static> {
    let (q_offsets, kv_lens) = ((&[0, 1]).into(), (&[4]).into());
    Batch { num_requests: 1, q_offsets, kv_lens, ..Default::default() }
}

fn page_table() -> PageTable<'static> {
    PageTable { pages: (&[0]).into(), columns: 1, ..Default::default() }
}

fn args(indices: &mut [i32]) -> SelectArgs<'_> {
    SelectArgs {
        num_tokens: 1,
        page_table: page_table(),
        q: (&[ONE; 128]).into(),
        weights: (&[1f32]).into(),
        indices: indices.into(),
        ..Default::default()
    }
}

#[test]
fn attention_sees_the_keys_that_the_indexer_lists() -> Result<()> {
    let backend = Backend::cpu()?;
    let indexer = backend.select_plan(&desc())?;
    let keys = packed(&backend, RowFormat::Packed132, 128, [1.0, 4.0, -8.0, 3.0]);
    let (mut workspace, mut list) = (Workspace::host(indexer.workspace_size()), [0; 2]);
    indexer.schedule(&batch(), &mut workspace, NOW)?.run(&keys, args(&mut list), NOW)?;
    assert_eq!(list, [1, 3]);

    let plan = backend.plan(&PlanDesc {
        q_heads: 1,
        dim_qk: 576,
        dim_v: 512,
        q_dtype: DType::F32,
        row_format: RowFormat::Packed656,
        page_size: 4,
        max_requests: 1,
        max_tokens: 1,
        max_kv_len: 4,
        scale: 1.0,
        top_k: 2,
        block_size: 1,
        ..Default::default()
    })?;
    assert_eq!(plan.describe()?.row_format, RowFormat::Packed656);
    let latents = packed(&backend, RowFormat::Packed656, 576, [64.0, 2.0, 32.0, 6.0]);
    let (mut workspace, mut out) = (Workspace::host(plan.workspace_size()), [0f32; 512]);
    let args = RunArgs {
        num_tokens: 1,
        page_table: Some(page_table()),
        q: (&[0f32; 576]).into(),
        block_indices: (&list).into(),
        out: (&mut out).into(),
        ..Default::default()
    };
    plan.schedule(&batch(), &mut workspace, NOW)?.run(Some(&latents), args, NOW)?;
    assert_eq!(out, [4.0; 512]);
    Ok(())
}

#[test]
fn one_softmax_covers_a_window_and_listed_entries() -> Result<()> {
    let backend = Backend::cpu()?;
    let plan = backend.plan(&PlanDesc {
        q_heads: 1,
        dim_qk: 512,
        q_dtype: DType::F32,
        row_format: RowFormat::Packed584,
        page_size: 4,
        max_requests: 1,
        max_tokens: 1,
        max_kv_len: 4,
        causal: true,
        window: 1,
        top_k: 2,
        index_lens: true,
        extra_ratio: 2,
        ..Default::default()
    })?;
    let window = packed(&backend, RowFormat::Packed584, 512, [64.0, 64.0, 64.0, 6.0]);
    let entries = packed(&backend, RowFormat::Packed584, 512, [32.0, 2.0, 32.0, 32.0]);
    let (mut workspace, mut out) = (Workspace::host(plan.workspace_size()), [0f32; 512]);
    let args = RunArgs {
        num_tokens: 1,
        page_table: Some(page_table()),
        q: (&[0f32; 512]).into(),
        block_indices: (&[1, 0]).into(),
        index_lens: (&[1]).into(),
        extra_cache: Some(&entries),
        extra_page_table: Some(page_table()),
        out: (&mut out).into(),
        ..Default::default()
    };
    plan.schedule(&batch(), &mut workspace, NOW)?.run(Some(&window), args, NOW)?;
    assert_eq!(out, [4.0; 512]);
    Ok(())
}

#[test]
fn bad_arguments_are_refused() -> Result<()> {
    let backend = Backend::cpu()?;
    let plan = backend.select_plan(&desc())?;
    let keys = packed(&backend, RowFormat::Packed132, 128, [0.0; 4]);
    let (mut workspace, mut list) = (Workspace::host(plan.workspace_size()), [0; 2]);
    let mut step = plan.schedule(&batch(), &mut workspace, NOW)?;
    let mut refusal = |args: SelectArgs<'_>| step.run(&keys, args, NOW).unwrap_err();

    let wide_q = SelectArgs { q: (&[1f32; 128]).into(), ..args(&mut list) };
    assert!(refusal(wide_q).message().contains("q holds F32, but must hold E4m3"));
    assert!(refusal(args(&mut list[..1])).message().contains("indices_bytes is 4"));
    let page_table = PageTable { pages: (&[7]).into(), ..page_table() };
    assert_eq!(refusal(SelectArgs { page_table, ..args(&mut list) }).kind(), ErrorKind::Metadata);
    Ok(())
}

#[test]
fn a_plan_describes_and_explains_itself() -> Result<()> {
    let backend = Backend::cpu()?;
    let blocks = SelectDesc {
        score_kind: ScoreKind::BlockMax,
        row_format: RowFormat::Plain,
        last_blocks: 1,
        ..desc()
    };
    let (bf16, kernel) = (Some(DType::Bf16), Some("cpu_select"));
    let resolved = SelectDesc {
        q_dtype: bf16,
        kv_dtype: bf16,
        max_query_len: 1,
        block_size: 4,
        kernel,
        ..blocks
    };
    assert_eq!(backend.select_plan(&blocks)?.describe()?, resolved);
    let mut kernels = backend.explain_select(Some(&blocks))?;
    kernels.retain(|kernel| kernel.verdict == Verdict::Chosen);
    assert_eq!(kernels.iter().map(|kernel| &kernel.name).collect::<Vec<_>>(), ["cpu_select"]);
    Ok(())
}

#[test]
fn a_capture_holds_the_list() -> Result<()> {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("select.capture");
    let backend = Backend::cpu()?;
    let indexer = backend.select_plan(&desc())?;
    let keys = packed(&backend, RowFormat::Packed132, 128, [1.0, 4.0, -8.0, 3.0]);
    let (mut workspace, mut list) = (Workspace::host(indexer.workspace_size()), [0; 2]);
    let mut step = indexer.schedule(&batch(), &mut workspace, NOW)?;
    step.run(&keys, args(&mut list), NOW)?;
    step.capture(&keys, args(&mut list), &CaptureDesc::new(&path), NOW)?;
    assert!(std::fs::read(path).unwrap().windows(8).any(|bytes| bytes == [1, 0, 0, 0, 3, 0, 0, 0]));
    Ok(())
}
