import ij.IJ;
import ij.ImagePlus;
import ij.plugin.frame.RoiManager;
import ij.process.ImageStatistics;

/** For each pair of an image and a ROI archive, prints the first ROI's name, mean and area. */
public class MeasureRois {
    public static void main(String[] paths) {
        RoiManager manager = new RoiManager(true);
        for (int index = 0; index < paths.length; index += 2) {
            ImagePlus image = IJ.openImage(paths[index]);
            image.show();
            manager.reset();
            manager.runCommand("Open", paths[index + 1]);
            manager.select(image, 0);
            ImageStatistics statistics = image.getRawStatistics();
            System.out.println(
                manager.getName(0) + "," + statistics.mean + "," + statistics.pixelCount);
            image.close();
        }
        System.exit(0);
    }
}
