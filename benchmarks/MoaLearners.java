import com.yahoo.labs.samoa.instances.Instance;
import java.lang.management.ManagementFactory;
import java.util.ArrayList;
import java.util.List;
import moa.classifiers.Classifier;
import moa.options.ClassOption;
import moa.streams.ArffFileStream;

/** Test-then-train over an ARFF file held in memory. Prints each learner's accuracy and its best rows a second. */
public class MoaLearners {
    private static final long LEAST_NANOS = 2_000_000_000L;

    public static void main(String[] arguments) throws Exception {
        ArffFileStream stream = new ArffFileStream(arguments[0], -1);
        stream.prepareForUse();
        List<Instance> rows = new ArrayList<>();
        while (stream.hasMoreInstances()) rows.add(stream.nextInstance().getData());

        for (int index = 1; index < arguments.length; index++) {
            long best = Long.MAX_VALUE, spent = 0;
            int right = 0;
            // The early passes warm the JIT.
            for (int pass = 0; pass < 2 || spent < LEAST_NANOS; pass++) {
                Classifier learner = (Classifier) ClassOption.cliStringToObject(arguments[index], Classifier.class, null);
                learner.setModelContext(stream.getHeader());
                learner.prepareForUse();
                right = 0;
                long start = cpuNanos();
                for (Instance row : rows) {
                    if (learner.correctlyClassifies(row)) right++;
                    learner.trainOnInstance(row);
                }
                long taken = cpuNanos() - start;
                best = Math.min(best, taken);
                spent += taken;
            }
            System.out.println((double) right / rows.size() + " " + rows.size() * 1e9 / best);
        }
    }

    private static long cpuNanos() {
        return ManagementFactory.getThreadMXBean().getCurrentThreadCpuTime();
    }
}
