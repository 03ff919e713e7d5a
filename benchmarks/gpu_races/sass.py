"""What the races ask of machine code, beyond what an estimate does."""

from torch_pallas.backends.gpu.pricing import floors


class Code(floors.Code):
    def is_guess(self, at):
        """Whether it matters which way a block jumps. Floats decide a few short skips, as around a slow division."""
        target = self.exits[at][1]
        return not at < target < len(self.blocks) or sum(map(len, self.blocks[at + 1 : target])) > 64

    def _counts(self, at):
        counts = super()._counts(at)
        for each in self.blocks[at]:
            if each.flops:
                shape = each.flags[0]
                kind = f"{'wgmma' if 'x' in shape else 'mma'} {shape}{' tf32' * ('TF32' in each.flags)}"
                counts.update({"flops": each.flops, kind: each.flops})
            elif each.name in ("LDG", "LDGSTS") and each not in self.steering:
                counts[f"loads of {8 * each.width}"] += 32 * each.width
                counts["cp.async"] += 32 * each.width * (each.name == "LDGSTS")
            elif each.name in ("BAR", "UTMALDG"):
                counts[each.name] += 1
        return counts
