//! Layouts from masks and from BSR indices. One is accepted only if it is valid, and then gives the
//! right result, as it is and transposed.
#![no_main]

use groupmm::{BlockLayout, Device, Options, Sparse, Stream, Tensor, TensorMut, dsd};
use groupmm_fuzz::Choices;

/// The head, the row and the column of each block, if the indices are valid.
fn blocks_of(shape: [usize; 3], starts: &[i64], columns: &[i64]) -> Option<Vec<[usize; 3]>> {
    let [heads, rows, cols] = shape;
    let is_valid = Some(starts.len() - 1) == heads.checked_mul(rows)
        && (starts[0], starts[starts.len() - 1]) == (0, columns.len() as i64)
        && starts.is_sorted()
        && columns.iter().all(|&col| col >= 0 && (col as usize) < cols);
    let block_row = |(block_row, ends): (usize, &[i64])| {
        let columns = &columns[ends[0] as usize..ends[1] as usize];
        Vec::from_iter(
            columns.iter().map(|&col| [block_row / rows, block_row % rows, col as usize]),
        )
    };
    is_valid.then(|| starts.windows(2).enumerate().flat_map(block_row).collect())
}

/// Block i is full of i + 1, and each block row of the dense column has a number of its own.
fn multiply(stream: &mut Stream, layout: &BlockLayout, blocks: &[[usize; 3]], is_turned: bool) {
    let ([heads, rows, cols], side) = (layout.shape(), layout.block());
    let (rows, cols) = if is_turned { (cols, rows) } else { (rows, cols) };
    let a = Vec::from_iter((0..blocks.len() * side * side).map(|i| (i / side / side + 1) as f32));
    let b = Vec::from_iter((0..heads * cols * side).map(|i| (i / side + 1) as f32));
    let (mut out, mut expected) = (vec![f32::NAN; heads * rows * side], vec![0.0; heads * rows]);
    for (index, &[head, row, col]) in blocks.iter().enumerate() {
        let (row, col) = if is_turned { (col, row) } else { (row, col) };
        expected[head * rows + row] += ((index + 1) * (head * cols + col + 1) * side) as f32;
    }
    let a = Sparse::new(Tensor::new(&a, &[blocks.len(), side, side]).unwrap(), layout);
    let b = Tensor::new(&b, &[1, heads, cols * side, 1]).unwrap();
    let to = TensorMut::new(&mut out, &[1, heads, rows * side, 1]).unwrap();
    let a = if is_turned { a.transposed() } else { a };
    dsd(a, b, to, &Options::default()).unwrap().run(stream).unwrap();
    assert!(out.iter().enumerate().all(|(i, &sum)| sum == expected[i / side]));
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (choices, mut stream) = (&mut Choices::new(bytes), Stream::new(Device::cpu()).unwrap());
    let sizes @ [heads, rows, cols] = [3, 6, 12].map(|end| choices.below(end));
    let side = choices.one_of(&[16, 32, 64, 128]);
    let side = choices.nearly(side) as usize;
    let mut mask = Vec::from_iter((0..heads * rows * cols).map(|_| choices.below(2) as i64));
    let (mut starts, mut columns) = (vec![0], Vec::new());
    for block_row in 0..heads * rows {
        columns.extend(
            (0..cols).filter(|col| mask[block_row * cols + col] == 1).map(|col| col as i64),
        );
        starts.push(columns.len() as i64);
    }
    let shape = sizes.map(|len| choices.nearly(len as i64) as usize);
    let (layout, blocks) = if choices.flag() {
        for value in starts.iter_mut().chain(&mut columns) {
            *value = choices.nearly(*value);
        }
        let layout =
            BlockLayout::from_bsr(&mut stream, (&starts).into(), (&columns).into(), shape, side);
        (layout, blocks_of(shape, &starts, &columns))
    } else {
        let honest = mask.clone();
        mask.iter_mut().for_each(|value| *value = choices.nearly(*value).max(*value));
        let is_changed = mask != honest;
        let Ok(tensor) = Tensor::new(&mask, &shape) else { return };
        let layout = BlockLayout::from_mask(&mut stream, tensor, side);
        if mask.iter().all(|&value| value <= 1) && (is_changed || shape != sizes) {
            return; // another valid mask, which some other input gives as it is
        }
        (layout, blocks_of(shape, &starts, &columns).filter(|_| !is_changed))
    };
    let is_small = shape.iter().all(|&len| len < 20) && [16, 32, 64, 128].contains(&side);
    match (layout, blocks) {
        (Ok(_), None) => panic!("{starts:?} and {columns:?} for {shape:?} were accepted"),
        (Ok(layout), Some(blocks)) if is_small => {
            assert_eq!((layout.shape(), layout.blocks()), (shape, blocks.len()));
            for is_turned in [false, true] {
                multiply(&mut stream, &layout, &blocks, is_turned);
            }
        }
        (Err(error), Some(_)) if is_small => panic!("a valid layout was refused: {error}"),
        _ => {}
    }
});
