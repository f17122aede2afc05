import com.yahoo.labs.samoa.instances.Instance;
import java.lang.management.ManagementFactory;
import java.util.ArrayList;
import java.util.List;
import moa.classifiers.Classifier;
import moa.options.ClassOption;
import moa.streams.ArffFileStream;

/** Test-then-train over an ARFF file held in memory. Prints the accuracy, and the best pass's wall and CPU seconds. */
public class MoaLearner {
    private static final long LEAST_NANOS = 2_000_000_000L;

    public static void main(String[] arguments) throws Exception {
        ArffFileStream stream = new ArffFileStream(arguments[0], -1);
        stream.prepareForUse();
        List<Instance> rows = new ArrayList<>();
        while (stream.hasMoreInstances()) rows.add(stream.nextInstance().getData());

        long bestCpu = Long.MAX_VALUE, itsWall = 0, spent = 0;
        int right = 0;
        // The early passes warm the JIT.
        for (int pass = 0; pass < 2 || spent < LEAST_NANOS; pass++) {
            Classifier learner = (Classifier) ClassOption.cliStringToObject(arguments[1], Classifier.class, null);
            learner.setModelContext(stream.getHeader());
            learner.prepareForUse();
            right = 0;
            long wall = System.nanoTime(), start = cpuNanos();
            for (Instance row : rows) {
                if (learner.correctlyClassifies(row)) right++;
                learner.trainOnInstance(row);
            }
            long taken = cpuNanos() - start;
            if (taken < bestCpu) {
                bestCpu = taken;
                itsWall = System.nanoTime() - wall;
            }
            spent += taken;
        }
        System.out.println(List.of((double) right / rows.size(), itsWall / 1e9, bestCpu / 1e9));
    }

    private static long cpuNanos() {
        return ManagementFactory.getThreadMXBean().getCurrentThreadCpuTime();
    }
}
