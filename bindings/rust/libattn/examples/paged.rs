//! Prefills two prompts into a paged cache and then decodes, on the CPU and in safe Rust.

mod common;

use common::*;
use half::bf16;
use libattn::{Backend, Batch, CacheDesc, PageTable, RunArgs, Stream, Workspace, WriteArgs};

fn main() -> libattn::Result<()> {
    let backend = Backend::cpu()?;
    let plan = backend.plan(&plan_desc(PROMPT_LEN))?;
    let mut workspace = Workspace::host(plan.workspace_size());

    let mut k_pages = vec![bf16::NAN; PAGES * PAGE_SIZE * KV_HEADS * DIM];
    let mut v_pages = k_pages.clone();
    let mut cache = backend.cache(CacheDesc {
        num_pages: PAGES,
        page_size: PAGE_SIZE,
        kv_heads: KV_HEADS,
        dim_qk: DIM,
        k: (&mut k_pages).into(),
        v: (&mut v_pages).into(),
        ..Default::default()
    })?;
    let page_table = PageTable {
        pages: (&PAGE_TABLE).into(),
        columns: MAX_LEN / PAGE_SIZE,
        ..Default::default()
    };

    let decodes = (PROMPT_LEN..MAX_LEN).map(|position| position..position + 1);
    let mut worst = 0f64;
    for positions in std::iter::once(0..PROMPT_LEN).chain(decodes) {
        let inputs = Inputs::new(positions);
        let num_tokens = inputs.slots.len();
        let mut out = vec![bf16::NAN; inputs.q.len()];

        let batch = Batch {
            num_requests: REQUESTS,
            q_offsets: (&inputs.q_offsets).into(),
            kv_lens: (&inputs.kv_lens).into(),
            ..Default::default()
        };
        let mut step = plan.schedule(&batch, &mut workspace, Stream::DEFAULT)?;

        // A model repeats the rest for each layer.
        let write = WriteArgs {
            num_tokens,
            slots: (&inputs.slots).into(),
            k: (&inputs.k).into(),
            v: (&inputs.v).into(),
            ..Default::default()
        };
        cache.write(write, Stream::DEFAULT)?;
        let run = RunArgs {
            num_tokens,
            page_table: Some(page_table),
            q: (&inputs.q).into(),
            out: (&mut out).into(),
            ..Default::default()
        };
        step.run(Some(&cache), run, Stream::DEFAULT)?;

        worst = worst.max(inputs.check(&out));
    }
    let (name, steps) = (&backend.info().name, MAX_LEN - PROMPT_LEN);
    println!("{name}: a prefill and {steps} decode steps, largest error {worst:.1e}");
    Ok(())
}
