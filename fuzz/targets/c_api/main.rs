//! The C API's structs for GEMMs, FP8, segments, layers, routings, block-sparse GEMMs, and quantised
//! weights and their conversions.
#![no_main]

mod quantized;

use std::ffi::c_void;
use std::ptr;

use groupmm::{DType, Operand};
use groupmm_capi::types::*;
use groupmm_capi::*;
use groupmm_fuzz::{Arena, Described, FLOATS, Form};

const CPU: groupmm_device = groupmm_device { runtime: GROUPMM_CPU, index: 0 };

type Sizer<T> =
    unsafe extern "C" fn(*const T, *const groupmm_options, *mut usize) -> groupmm_status;
type Runner<T> = unsafe extern "C" fn(
    *const T,
    *const groupmm_options,
    *mut c_void,
    usize,
    *mut c_void,
) -> groupmm_status;

fn in_c(it: Described) -> groupmm_tensor {
    let axes = |values: &[usize]| std::array::from_fn(|i| values.get(i).map_or(0, |&v| v as i64));
    let dtype = match it.dtype {
        DType::Bf16 => GROUPMM_BF16,
        DType::F16 => GROUPMM_F16,
        DType::F32 => GROUPMM_F32,
        DType::I32 => GROUPMM_I32,
        DType::I64 => GROUPMM_I64,
        DType::E4m3 => GROUPMM_E4M3,
        DType::E4m3Fnuz => GROUPMM_E4M3_FNUZ,
        DType::E8m0 => GROUPMM_E8M0,
        DType::U8 => GROUPMM_U8,
        other => unreachable!("the C API has no {other}"),
    };
    let (data, rank) = (ptr::with_exposed_provenance_mut(it.address), it.shape.len() as i32);
    groupmm_tensor { data, dtype, rank, shape: axes(&it.shape), strides: axes(&it.strides) }
}

fn one(tensor: groupmm_tensor) -> groupmm_operand {
    groupmm_operand { tensor, ..Default::default() }
}

/// A struct's tensors.
struct Maker<'a>(Arena<'a>);

impl Maker<'_> {
    fn input(&mut self, dtype: DType, shape: &[usize]) -> groupmm_tensor {
        in_c(self.0.input(dtype, shape))
    }

    fn output(&mut self, dtype: DType, shape: &[usize]) -> groupmm_tensor {
        in_c(self.0.output(dtype, shape))
    }

    fn maybe(&mut self, make: impl FnOnce(&mut Self) -> groupmm_tensor) -> groupmm_tensor {
        if self.0.choices.flag() { make(self) } else { groupmm_tensor::default() }
    }

    fn ends(&mut self, count: usize, total: usize) -> groupmm_tensor {
        let ends = self.0.choices.ends(count, total);
        in_c(self.0.table(&[count], &ends))
    }

    /// From -1 to just before `end`.
    fn ids(&mut self, shape: &[usize], end: usize) -> groupmm_tensor {
        let id = |_| self.0.choices.below(end + 1) as i64 - 1;
        let ids = Vec::from_iter((0..shape.iter().product()).map(id));
        in_c(self.0.table(shape, &ids))
    }

    fn lengths<const N: usize>(&mut self) -> [usize; N] {
        [(); N].map(|()| self.0.choices.length())
    }

    /// One of an enum's values from 1 on, or with a flaw none of them.
    fn variant(&mut self, count: usize) -> u32 {
        let variant = self.0.choices.below(count) as i64 + 1;
        if self.0.choices.is_flawed() {
            self.0.choices.one_of(&[0, 99, !0])
        } else {
            variant as u32
        }
    }

    /// Whether it ran.
    fn call<T>(&mut self, call: &T, size: Sizer<T>, run: Runner<T>) -> bool {
        let choices = &mut self.0.choices;
        let options = groupmm_options {
            struct_size: choices.nearly(size_of::<groupmm_options>() as i64) as usize,
            alpha: choices.one_of(&[1.0, 0.0, f32::NAN]),
            accumulate: choices.flag().into(),
            keep_tail: choices.flag().into(),
            batch_invariant: choices.flag().into(),
            allow_tf32: 0,
            max_sms: choices.nearly(0) as i32,
            rows_hint: choices.nearly(0),
        };
        if !self.0.can_plan() {
            return false;
        }
        let (mut bytes, mut has_run) = (0, false);
        // SAFETY: only the structs and the tables are read, and those are whole.
        let status = unsafe { size(call, &options, &mut bytes) };
        assert_ne!(status, GROUPMM_INTERNAL_ERROR);
        if status == GROUPMM_OK {
            self.0.verify(bytes, |workspace| {
                let workspace = ptr::with_exposed_provenance_mut(workspace);
                // SAFETY: the arena holds every tensor, and the workspace has that size.
                let status = unsafe { run(call, &options, workspace, bytes, ptr::null_mut()) };
                assert_eq!(status, GROUPMM_OK, "it had been accepted");
                has_run = true;
            });
        }
        has_run
    }

    /// A list's entries go into `lists`, which must outlive the call.
    fn operand(
        &mut self,
        given: Operand<Described>,
        lists: &mut Vec<Vec<groupmm_tensor>>,
    ) -> groupmm_operand {
        let list = match given {
            Operand::One(it) => return one(in_c(it)),
            Operand::List(list) => Vec::from_iter(list.into_iter().map(in_c)),
        };
        let (mut pointer, mut list_length) = (list.as_ptr(), list.len() as i64);
        if self.0.choices.is_flawed() {
            (pointer, list_length) = (ptr::null(), self.0.choices.wild() | 1);
        }
        lists.push(list);
        groupmm_operand { list: pointer, list_length, ..Default::default() }
    }

    fn gemm(&mut self, dtype: DType) {
        let mut call = groupmm_problem { form: self.variant(6), device: CPU, ..Default::default() };
        call.struct_size = self.0.choices.nearly(size_of_val(&call) as i64) as usize;
        let form = match call.form {
            GROUPMM_RAGGED_DEPTH => Form::RaggedK,
            GROUPMM_RAGGED_COLUMNS => Form::Columns,
            GROUPMM_BATCHED => Form::Batched,
            GROUPMM_LIST => Form::List,
            GROUPMM_COLUMN_SUMS => Form::BiasGradient,
            _ => Form::Rows,
        };
        let (extents @ [g, t, _, n, k], mut input) = (self.0.choices.extents(), dtype);
        if self.0.choices.flag() && (form == Form::Rows || self.0.choices.is_flawed()) {
            (input, call.scaling) = (DType::E4m3, self.variant(3));
            let (k_blocks, n_blocks) = (k.div_ceil(128), n.div_ceil(128));
            let [of_a, of_b]: [&[usize]; 2] = match call.scaling {
                GROUPMM_TENSOR_SCALES => [&[1], &[g]],
                GROUPMM_ROW_SCALES => [&[t], &[g, n]],
                _ => [&[t, k_blocks], &[g, k_blocks, n_blocks]],
            };
            [call.scale_a, call.scale_b] = [of_a, of_b].map(|shape| self.input(DType::F32, shape));
        }
        let (given, mut lists) = (self.0.gemm(form, [input, dtype], extents), Vec::new());
        let bias = given.bias.unwrap_or(Operand::List(Vec::new()));
        [call.a, call.b, call.bias, call.out] =
            [given.a, given.b, bias, given.out].map(|it| self.operand(it, &mut lists));
        *if given.are_sizes { &mut call.sizes } else { &mut call.offs } =
            given.offsets.map(in_c).unwrap_or_default();
        call.groups_on_host = self.0.choices.flag().into();
        self.call(&call, groupmm_workspace_bytes, groupmm_run);
    }

    /// An adapter for weights of `[E, K, N]`, or none. With `bank` it has so many.
    fn lora(
        &mut self,
        (dtype, pass): (DType, groupmm_pass),
        [e, k, n]: [usize; 3],
        bank: Option<usize>,
    ) -> groupmm_lora {
        if self.0.choices.below(3) < 2 {
            return groupmm_lora::default();
        }
        let (rank, dtype) =
            (self.0.choices.one_of(&[2, 8, 0, 65]), self.0.choices.one_of(&[dtype, DType::F32]));
        let is_flat = self.0.choices.below(3) == 2;
        let sides = [([k, rank], [e * rank, k]), ([rank, n], [n, rank * e])];
        let [(a, da), (b, db)] = sides.map(|([rows, cols], flat)| {
            let experts = self.0.choices.one_of(&[e, e, 1]);
            let stacked = bank.into_iter().chain([experts, rows, cols]);
            let shape = if is_flat { flat.into() } else { Vec::from_iter(stacked) };
            let gradient = match pass {
                GROUPMM_BACKWARD => self.maybe(|maker| maker.output(dtype, &shape)),
                _ => groupmm_tensor::default(),
            };
            (self.input(dtype, &shape), gradient)
        });
        let scale = self.0.choices.one_of(&[0.5, 0.5, 0.5, 0.0, f32::NAN]);
        groupmm_lora { a, b, da, db, scale, reserved: -1 }
    }

    fn segments(&mut self, dtype: DType) {
        let ([t, k, rank], adapters, form) =
            (self.lengths(), self.0.choices.below(4), self.variant(3));
        let count = if form == GROUPMM_LORA { 1 + self.0.choices.below(3) } else { 1 };
        let slices = Vec::from_iter((0..count).map(|_| {
            let (mut slice, mut n) = (groupmm_slice::default(), rank);
            slice.a.matrices = one(self.input(dtype, &[adapters, k, rank]));
            if form == GROUPMM_LORA {
                [n] = self.lengths();
                slice.b.matrices = one(self.input(dtype, &[adapters, rank, n]));
            }
            groupmm_slice { out: self.output(dtype, &[t, n]), ..slice }
        }));
        let offs = self.maybe(|maker| maker.ends(3, t));
        let call = groupmm_segments {
            struct_size: size_of::<groupmm_segments>(),
            form,
            device: CPU,
            x: self.input(dtype, &[t, k]),
            slices: slices.as_ptr(),
            slice_count: count as i64,
            ids: self.maybe(|maker| maker.ids(&[if offs.rank > 0 { 3 } else { t }], adapters)),
            offs,
            ranks: self.maybe(|maker| maker.ends(adapters, rank.min(k))),
            scales: self.maybe(|maker| in_c(maker.0.host_input(DType::F32, &[adapters]))),
            tables_on_host: 1,
            reserved: -1,
        };
        self.call(&call, groupmm_segments_workspace_bytes, groupmm_segments_run);
    }

    fn layer(&mut self, dtype: DType) {
        let ([t], [e, top_k]) = (self.lengths(), [4, 3].map(|n| self.0.choices.below(n)));
        let is_packed = self.0.choices.flag();
        let [h, inner] = if is_packed { self.blocks() } else { self.lengths() };
        let (pass, activation) = (self.variant(2), self.variant(14));
        let w =
            if (GROUPMM_SILU..=GROUPMM_RELU2).contains(&activation) { inner } else { 2 * inner };
        // Ids, offsets or counts. With counts, `t` is the capacity.
        let (form, is_unsummed) = (self.0.choices.below(3), self.0.choices.flag());
        let (tokens, slots) = match form {
            0 => (vec![t], vec![t, top_k]),
            1 => (vec![t], vec![t]),
            _ => (vec![e, t], vec![e, t]),
        };
        let [of_x, of_y] = [&tokens, if is_unsummed { &slots } else { &tokens }]
            .map(|outer| [outer, &[h][..]].concat());
        let rows = slots.iter().product();
        let is_fp8 = if is_packed { self.0.choices.is_flawed() } else { self.0.choices.flag() };
        let weights = if is_fp8 { DType::E4m3 } else { dtype };
        let mut call = groupmm_moe {
            struct_size: size_of::<groupmm_moe>(),
            pass,
            device: CPU,
            activation,
            gate_limit: self.0.choices.one_of(&[0.0, 7.0, -1.0, f32::NAN]),
            gate_softcap: self.0.choices.one_of(&[0.0, 0.0, 4.0]),
            x: self.input(dtype, &of_x),
            expert_weights: self.maybe(|maker| maker.input(DType::F32, &slots)),
            expert_map: self.maybe(|maker| maker.ids(&[e], e + 1)),
            is_unsummed: is_unsummed.into(),
            workspace_limit: self.0.choices.one_of(&[0, 0, 1, 4096, 1 << 16]),
            bias_in: self.maybe(|maker| maker.input(dtype, &[e, w])),
            bias_out: self.maybe(|maker| maker.input(dtype, &[e, h])),
            ..Default::default()
        };
        let shapes = [[e, h, w], [e, inner, h]];
        let packed = shapes.map(|shape| {
            (is_packed && self.0.choices.below(4) < 3).then(|| self.quantized(shape, false))
        });
        [call.quantized_in, call.quantized_out] =
            packed.each_ref().map(|it| it.as_ref().map_or(ptr::null(), ptr::from_ref));
        [call.w_in, call.w_out] = [0, 1].map(|gemm| match packed[gemm] {
            None => one(self.input(weights, &shapes[gemm])),
            Some(_) => groupmm_operand::default(),
        });
        let bank = self.0.choices.one_of(&[None, None, None, Some(2), Some(0)]);
        [call.lora_in, call.lora_out] = shapes.map(|shape| self.lora((dtype, pass), shape, bank));
        if let Some(adapters) = bank {
            call.lora_ids = self.ids(&tokens, adapters);
        }
        let groupmm_tensor { rank, shape, .. } = call.lora_in.a;
        let rank =
            if rank == 2 { shape[0] / e.max(1) as i64 } else { shape[2] }.clamp(0, 65) as usize;
        let saved = [rows, w + rank.next_multiple_of(64)];
        match form {
            0 => call.expert_ids = self.ids(&slots, e + 1),
            1 => call.offs = self.ends(e, t),
            _ => call.counts = self.ids(&[e], t + 1),
        }
        if is_fp8 {
            [call.scale_in, call.scale_out] = [[h, w], [inner, h]].map(|[k, n]| {
                let side = self.0.choices.one_of(&[128, 64, 32]);
                let (down, across, half) =
                    (k.div_ceil(side), n.div_ceil(side), inner.div_ceil(side));
                let shapes = [&[e, down, across][..], &[e, down, 2, half], &[e, n], &[e, 2], &[e]];
                let shape = self.0.choices.one_of(&shapes);
                let dtype = self.0.choices.one_of(&[DType::F32, DType::Bf16]);
                self.input(dtype, shape)
            });
            if self.0.choices.flag() {
                call.x = self.input(weights, &of_x);
                call.x_scale = self.input(DType::F32, &[&tokens[..], &[h.div_ceil(128)]].concat());
            }
        }
        if pass == GROUPMM_BACKWARD {
            (call.saved, call.dy) = (self.input(dtype, &saved), self.input(dtype, &of_y));
            let mut gradient = |shape: &[usize]| self.maybe(|maker| maker.output(dtype, shape));
            (call.dx, call.d_expert_weights) = (gradient(&of_x), gradient(&slots));
            (call.dw_in, call.dw_out) = (one(gradient(&[e, h, w])), one(gradient(&[e, inner, h])));
            (call.d_bias_in, call.d_bias_out) = (gradient(&[e, w]), gradient(&[e, h]));
        } else {
            call.saved = self.maybe(|maker| maker.output(dtype, &saved));
            call.y = self.output(dtype, &of_y);
        }
        self.call(&call, groupmm_moe_workspace_bytes, groupmm_moe_run);
    }

    /// The tables of the later steps hold anything.
    fn routing(&mut self, dtype: DType) {
        let ([t, h], [e, top_k]) = (self.lengths(), [4, 3].map(|n| self.0.choices.below(n)));
        let (struct_size, step) = (size_of::<groupmm_routing>(), self.variant(4));
        let mut call = groupmm_routing { struct_size, step, device: CPU, ..Default::default() };
        if step == GROUPMM_SORT {
            call.expert_ids = self.ids(&[t, top_k], e + 1);
            call.expert_map = self.maybe(|maker| maker.ids(&[e], e + 1));
            call.offs = self.output(DType::I32, &[e]);
            call.row_of_slot = self.output(DType::I32, &[t, top_k]);
            call.row_experts = self.maybe(|maker| maker.output(DType::I32, &[t * top_k]));
        } else {
            call.offs = self.ids(&[e], t * top_k + 2);
            call.row_of_slot = self.ids(&[t, top_k], t * top_k + 1);
            call.expert_weights = self.maybe(|maker| maker.input(DType::F32, &[t, top_k]));
            let take = |writer| if step == writer { Self::output } else { Self::input };
            call.tokens = take(GROUPMM_COMBINE)(self, dtype, &[t, h]);
            call.rows = take(GROUPMM_GATHER)(self, dtype, &[t * top_k, h]);
            call.d_expert_weights = take(GROUPMM_WEIGHTS_GRADIENT)(self, dtype, &[t, top_k]);
        }
        self.call(&call, groupmm_routing_workspace_bytes, groupmm_routing_run);
    }

    fn quantization(&mut self, dtype: DType) {
        let ([t, k], scaling) = (self.lengths(), self.variant(3));
        let scales: &[usize] = match scaling {
            GROUPMM_TENSOR_SCALES => &[1],
            GROUPMM_ROW_SCALES => &[t],
            _ => &[t, k.div_ceil(128)],
        };
        let call = groupmm_quantization {
            struct_size: size_of::<groupmm_quantization>(),
            scaling,
            device: CPU,
            x: self.input(dtype, &[t, k]),
            out: self.output(DType::E4m3Fnuz, &[t, k]),
            scales: self.output(DType::F32, scales),
        };
        self.call(&call, groupmm_quantization_workspace_bytes, groupmm_quantization_run);
    }

    /// One whose tables, which `tables` holds, have been filled.
    fn layout(&mut self, tables: &mut Vec<i32>) -> Option<groupmm_layout> {
        let choices = &mut self.0.choices;
        let [heads, rows, cols, blocks] = [3, 4, 4, 5].map(|end| choices.below(end));
        let mut starts = choices.ends(heads * rows + 1, blocks);
        (starts[0], starts[heads * rows]) = (0, blocks as i64);
        let columns = Vec::from_iter((0..blocks).map(|_| choices.below(cols) as i64));
        let [heads, rows, cols, block, blocks] =
            [heads, rows, cols, 16 << choices.below(2), blocks].map(|n| choices.nearly(n as i64));
        let mut layout =
            groupmm_layout { heads, rows, cols, block, blocks, tables: ptr::null_mut() };
        let mut bytes = 0;
        // SAFETY: it reads the struct, and writes the size.
        let status = unsafe { groupmm_layout_bytes(&layout, &mut bytes) };
        assert_ne!(status, GROUPMM_INTERNAL_ERROR);
        (bytes < 1 << 16).then_some(())?;
        *tables = vec![-1; bytes / size_of::<i32>()];
        layout.tables = tables.as_mut_ptr().cast();
        let [row_starts, columns] =
            [starts, columns].map(|it| in_c(self.0.table(&[it.len()], &it)));
        let struct_size = size_of::<groupmm_indexing>();
        let call = groupmm_indexing { struct_size, device: CPU, layout, row_starts, columns };
        self.call(&call, groupmm_indexing_workspace_bytes, groupmm_indexing_run).then_some(layout)
    }

    fn sparse(&mut self, dtype: DType) {
        let mut tables = Vec::new();
        let Some(layout) = self.layout(&mut tables) else { return };
        let (mode, is_transposed) = (self.variant(3), self.0.choices.flag());
        let (batch, free) = (self.0.choices.one_of(&[1, 2, 0]), self.0.choices.length());
        let [heads, rows, cols, block, blocks] =
            [layout.heads, layout.rows, layout.cols, layout.block, layout.blocks]
                .map(|n| n as usize);
        let [rows, cols] =
            if is_transposed { [cols, rows] } else { [rows, cols] }.map(|n| n * block);
        let (sparse, [m, k, n]) = match mode {
            GROUPMM_DSD => (0, [rows, cols, free]),
            GROUPMM_DDS => (1, [free, rows, cols]),
            _ => (2, [rows, free, cols]),
        };
        let mut shapes = [[m, k], [k, n], [m, n]].map(|[rows, cols]| [batch, heads, rows, cols]);
        shapes[sparse] = [batch, blocks, block, block];
        let call = groupmm_sparse {
            struct_size: size_of::<groupmm_sparse>(),
            mode,
            device: CPU,
            layout,
            a: self.input(dtype, &shapes[0]),
            b: self.input(dtype, &shapes[1]),
            out: self.output(dtype, &shapes[2]),
            is_transposed: is_transposed.into(),
            reserved: -1,
        };
        self.call(&call, groupmm_sparse_workspace_bytes, groupmm_sparse_run);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut maker = Maker(Arena::new(bytes));
    let kinds = [
        Maker::gemm,
        Maker::segments,
        Maker::layer,
        Maker::routing,
        Maker::quantization,
        Maker::sparse,
        Maker::quantized_gemm,
        Maker::conversion,
    ];
    let (make, dtype) = (maker.0.choices.one_of(&kinds), maker.0.choices.one_of(&FLOATS));
    make(&mut maker, dtype);
});
